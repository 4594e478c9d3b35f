# Lets kustomize rename the trainer's image, which the operator gets in an environment variable.
images:
  - {kind: Deployment, path: "spec/template/spec/containers[]/env[]/value"}
