# AlexNet on random images: for `layerwise inspect` and `layerwise plan`, and for timing a cluster without data.
apiVersion: layerwise.dev/v1alpha1
kind: TrainingJob
metadata:
  name: alexnet-synthetic
spec:
  model:
    name: alexnet
    args: {classes: 1000}
  data:
    format: synthetic
  training:
    batchSize: 64
    steps: 20
  workers: {replicas: 2}
  parameterServers: {replicas: 1}
  output:
    discard: true
