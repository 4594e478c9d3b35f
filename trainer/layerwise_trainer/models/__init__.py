"""Built-in models, and the building of users' own. Importing this lets plain Keras load a saved `alexnet`."""

from layerwise_trainer.models.layers import GroupedConv2D, ResponseNormalization

__all__ = ["GroupedConv2D", "ResponseNormalization"]
