apiVersion: v2
name: layerwise
description: Places each layer of a Keras model on a cluster's GPU and CPU nodes, and trains it
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [tensorflow, keras, training, gpu, operator]
