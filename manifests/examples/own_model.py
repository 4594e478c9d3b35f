"""An ordinary Keras model. Its compiled optimizer, loss and metrics are used, since own-model.yaml names none."""

import keras
from keras import layers


def build(width: int) -> keras.Model:
    image = keras.Input((28, 28))
    hidden = layers.Dense(width, activation="relu")(layers.Flatten()(image))
    hidden = hidden + layers.Dense(width, activation="relu")(layers.Dropout(0.2)(hidden))
    model = keras.Model(image, layers.Dense(10)(hidden))
    model.compile(
        optimizer=keras.optimizers.AdamW(0.002),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model
