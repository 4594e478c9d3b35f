"""The two layers that AlexNet needs and Keras lacks, or runs slowly."""

from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops


@keras.saving.register_keras_serializable("layerwise")
class GroupedConv2D(keras.layers.Conv2D):
    """`Conv2D` with the same weights and results, as one convolution per group: several times faster on a CPU."""

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        return convolve_by_group(self, inputs, kernel)


def convolve_by_group(layer: keras.layers.Conv2D, inputs: Any, kernel: Any) -> Any:
    convolve = partial(keras.layers.Conv2D.convolution_op, layer)
    if layer.groups == 1:
        return convolve(inputs, kernel)
    groups = zip(ops.split(inputs, layer.groups, axis=-1), ops.split(kernel, layer.groups, axis=-1), strict=True)
    return ops.concatenate([convolve(part, filters) for part, filters in groups], axis=-1)


@keras.saving.register_keras_serializable("layerwise")
class ResponseNormalization(keras.layers.Layer):
    """`x / (bias + alpha * s) ** 0.75`, where `s` sums the squares of the channels within `radius` of each."""

    def __init__(self, radius: int = 2, bias: float = 2.0, alpha: float = 1e-4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.radius, self.bias, self.alpha = radius, bias, alpha

    def call(self, inputs: Any) -> Any:
        channels = np.arange(inputs.shape[-1])
        band = ops.convert_to_tensor(self.alpha * (abs(channels[:, None] - channels) <= self.radius), inputs.dtype)
        rows = ops.reshape(inputs, (-1, len(channels)))
        # A matrix product and square roots are vectorised, which a sliding sum and a power are not.
        root = ops.rsqrt(ops.matmul(ops.square(rows), band) + self.bias)
        return ops.reshape(rows * root * ops.sqrt(root), (-1, *inputs.shape[1:]))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "radius": self.radius, "bias": self.bias, "alpha": self.alpha}
