"""Layerwise: the documents, planner, operator, metrics and command line. Nothing here imports TensorFlow."""
