"""The built-in networks, as plain Keras. Each ends in a softmax, which stays in float32 under mixed precision."""

import math
from collections.abc import Sequence

import keras
from keras import layers

from layerwise_trainer.models.layers import GroupedConv2D, ResponseNormalization


def softmax(input_shape: Sequence[int] = (784,), classes: int = 10) -> keras.Model:
    """Softmax regression on flattened inputs."""
    return keras.Sequential(
        [keras.Input((math.prod(input_shape),), name="features"), _classifier(classes, "fc1")], name="softmax"
    )


def cnn(
    input_shape: Sequence[int] = (28, 28, 1),
    classes: int = 10,
    filters: Sequence[int] = (32, 64),
    kernel_size: int = 3,
    dense: Sequence[int] = (128,),
    dropout: float = 0.3,
) -> keras.Model:
    """A block of convolution, ReLU and max-pooling for each of `filters`, then dense layers with dropout."""
    stack = [keras.Input(tuple(input_shape), name="image")]
    for number, count in enumerate(filters, 1):
        stack.append(layers.Conv2D(count, kernel_size, padding="same", activation="relu", name=f"conv{number}"))
        stack.append(layers.MaxPooling2D(2, padding="same", name=f"pool{number}"))
    stack.append(layers.Flatten(name="flatten"))
    for number, units in enumerate(dense, 1):
        stack.append(layers.Dense(units, activation="relu", name=f"fc{number}"))
        if dropout:
            stack.append(layers.Dropout(dropout, name=f"drop{number}"))
    return keras.Sequential([*stack, _classifier(classes, f"fc{len(dense) + 1}")], name="cnn")


def alexnet(input_shape: Sequence[int] = (227, 227, 3), classes: int = 1000, dropout: float = 0.5) -> keras.Model:
    """The two-group network of Krizhevsky, Sutskever and Hinton (2012)."""
    # The paper's Gaussian weights suit pixels up to 255 and a million images; He's also train on small sets.
    relu = {"activation": "relu", "kernel_initializer": "he_uniform"}
    return keras.Sequential(
        [
            keras.Input(tuple(input_shape), name="image"),
            layers.Conv2D(96, 11, strides=4, name="conv1", **relu),
            ResponseNormalization(name="norm1"),
            layers.MaxPooling2D(3, strides=2, name="pool1"),
            GroupedConv2D(256, 5, padding="same", groups=2, name="conv2", **relu),
            ResponseNormalization(name="norm2"),
            layers.MaxPooling2D(3, strides=2, name="pool2"),
            layers.Conv2D(384, 3, padding="same", name="conv3", **relu),
            GroupedConv2D(384, 3, padding="same", groups=2, name="conv4", **relu),
            GroupedConv2D(256, 3, padding="same", groups=2, name="conv5", **relu),
            layers.MaxPooling2D(3, strides=2, name="pool5"),
            layers.Flatten(name="flatten"),
            layers.Dense(4096, name="fc6", **relu),
            layers.Dropout(dropout, name="drop6"),
            layers.Dense(4096, name="fc7", **relu),
            layers.Dropout(dropout, name="drop7"),
            _classifier(classes, "fc8"),
        ],
        name="alexnet",
    )


def _classifier(classes: int, name: str) -> keras.Layer:
    return layers.Dense(classes, activation="softmax", dtype="float32", name=name)
