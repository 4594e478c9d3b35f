"""Normalisations in one pass over their input, where Keras makes a dozen."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from layerwise_trainer.models.layers import ResponseNormalization

_LEAST_EPSILON = 1.001e-5  # cuDNN's


def normalize_batch(
    layer: keras.layers.BatchNormalization, inputs: tf.Tensor, training: bool | None = None, mask: Any = None
) -> tf.Tensor:
    """Stands in for `layer.call`, with the kernel that oneDNN and cuDNN have for it."""
    is_usual = inputs.shape.rank == 4 and layer.axis in (-1, 3) and mask is None and not layer.renorm
    if not (training and layer.trainable and is_usual and layer.epsilon >= _LEAST_EPSILON) or (
        tf.float64 in (inputs.dtype, layer.variable_dtype)
    ):
        return type(layer).call(layer, inputs, training, mask)
    channels = inputs.shape[-1]
    outputs, mean, unbiased = tf.compat.v1.nn.fused_batch_norm(
        tf.cast(inputs, tf.float32),
        ops.cast(layer.gamma, "float32") if layer.scale else tf.ones(channels),
        ops.cast(layer.beta, "float32") if layer.center else tf.zeros(channels),
        epsilon=layer.epsilon,
    )
    variance = unbiased * (1 - 1 / tf.cast(tf.size(inputs, tf.int64) // channels, tf.float32))
    for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(ops.cast(moving, "float32") * layer.momentum + value * (1 - layer.momentum))
    return tf.cast(outputs, layer.compute_dtype)


def normalize_response(layer: ResponseNormalization, inputs: tf.Tensor) -> tf.Tensor:
    """Stands in for `layer.call` on a CPU. XLA makes one loop of it; it would slow the convolutions around it."""
    radius, bias, alpha = layer.radius, layer.bias, layer.alpha

    def window_sums(rows: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(rows, [(0, 0), (radius, radius)])
        return tf.add_n([padded[:, start : start + rows.shape[1]] for start in range(2 * radius + 1)])

    @tf.function(autograph=False, jit_compile=True)
    def forward(rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        root = tf.math.rsqrt(bias + alpha * window_sums(rows * rows))
        return rows * root * tf.sqrt(root), root

    @tf.function(autograph=False, jit_compile=True)
    def backward(upstream: tf.Tensor, rows: tf.Tensor, outputs: tf.Tensor, root: tf.Tensor) -> tf.Tensor:
        return upstream * root * tf.sqrt(root) - 1.5 * alpha * rows * window_sums(upstream * outputs * root * root)

    @tf.custom_gradient
    def normalization(rows: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        outputs, root = forward(rows)
        return outputs, lambda upstream: backward(upstream, rows, outputs, root)

    return tf.reshape(normalization(tf.reshape(inputs, (-1, inputs.shape[-1]))), (-1, *inputs.shape[1:]))
