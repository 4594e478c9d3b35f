"""Everything in Layerwise that imports TensorFlow."""
