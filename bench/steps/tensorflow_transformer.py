"""Trains a Keras transformer of 4 layers and width 256 with Adam, on batches of 8 by 128 tokens."""

import keras
import numpy as np
from keras import layers
from tensorflow_training import serve

WIDTH, WORDS, LENGTH = 256, 4096, 128


def transformer() -> keras.Model:
    tokens = keras.Input((LENGTH,), dtype="int64")
    x = layers.Embedding(WORDS, WIDTH)(tokens)
    for _ in range(4):
        normal = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, WIDTH // 4)(normal, normal, use_causal_mask=True)
        x += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, layers.Dense(WORDS)(layers.LayerNormalization()(x)))


if __name__ == "__main__":
    text = np.random.default_rng(0).integers(WORDS, size=(8, LENGTH + 1))
    serve(transformer, text[:, :-1], text[:, 1:])
