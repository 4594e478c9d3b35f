"""Networks for the planner's benchmarks, small enough that a step takes well under a second on one core."""

import keras
from keras import layers


def recommender(users: int = 200_000) -> keras.Model:
    ids = [keras.Input((), dtype="int32", name=name) for name in ("user_id", "item_id")]
    vectors = [layers.Embedding(users, 64, name="users")(ids[0]), layers.Embedding(20_000, 64, name="items")(ids[1])]
    x = layers.Concatenate(name="both")(vectors)
    for number, units in enumerate((1024, 512), start=1):
        x = layers.Dense(units, activation="relu", name=f"fc{number}")(x)
    return keras.Model(ids, layers.Dense(10, name="fc3")(x))


def transformer(width: int = 256, blocks: int = 2) -> keras.Model:
    tokens = keras.Input((64,), dtype="int32")
    x = layers.Embedding(8000, width, name="words")(tokens)
    for _ in range(blocks):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, width // 4)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(4 * width, activation="relu")(x)))
    return keras.Model(tokens, layers.Dense(4000, name="fc")(layers.GlobalAveragePooling1D(name="flatten")(x)))
