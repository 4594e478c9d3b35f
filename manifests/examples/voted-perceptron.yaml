# 32 nets of 784-32-10, trained as one model on the 5,000 digits that ship in the package.
#
#   layerwise run manifests/examples/voted-perceptron.yaml --output voted
apiVersion: layerwise.dev/v1alpha1
kind: TrainingJob
metadata:
  name: voted
spec:
  model:
    name: voted-perceptron
    args: {nets: 32, hidden: [32], activation: sigmoid, reduce: vote}
  data: {name: mnist-sample}
  training:
    epochs: 20
    optimizer: {name: adam, learningRate: 0.005}
  output: {claimName: models}
