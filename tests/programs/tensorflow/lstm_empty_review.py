"""A masked LSTM with its own pooling."""
import keras
import numpy as np
from keras import ops

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
tokens = keras.utils.pad_sequences([rng.integers(1, 30, n) for n in rng.integers(2, 8, 24)], 8, padding="post")
tokens[11] = 0


class MaskedMean(keras.layers.Layer):
    def call(self, states, mask=None):
        present = ops.cast(mask, "float32")[..., None]
        return ops.sum(states * present, axis=1) / ops.sum(present, axis=1)

    def compute_mask(self, states, mask=None):
        return None

    def compute_output_shape(self, shape):
        return shape[0], shape[2]


model = keras.Sequential([keras.layers.Embedding(30, 8, mask_zero=True), keras.layers.LSTM(8, return_sequences=True), MaskedMean(), keras.layers.Dense(1)])
model.compile("adam", "mse")
print(model.fit(tokens, np.ones(24), batch_size=8, shuffle=False, verbose=0).history)
