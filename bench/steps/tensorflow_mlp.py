"""Trains a 784-256-256-10 Keras MLP with Adam, on batches of 64."""

import keras
import numpy as np
from tensorflow_training import serve


def mlp() -> keras.Model:
    hidden = [keras.layers.Dense(256, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10)])


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    serve(mlp, rng.standard_normal((64, 784), np.float32), rng.integers(10, size=64))
