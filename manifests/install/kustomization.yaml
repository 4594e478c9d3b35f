# Layerwise without Helm. Set the two image names below, then: kubectl apply --server-side -k manifests/install
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [layerwise.yaml]
images:
  - {name: localhost/layerwise-operator, newName: localhost/layerwise-operator}
  - {name: localhost/layerwise-trainer, newName: localhost/layerwise-trainer}
configurations: [image-fields.yaml]
