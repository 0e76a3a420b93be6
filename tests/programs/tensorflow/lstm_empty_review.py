"""A masked LSTM with its own pooling."""
import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
tokens = keras.utils.pad_sequences([rng.integers(1, 30, n) for n in rng.integers(2, 8, 24)], 8, padding="post")
tokens[11] = 0


class Reviews(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed = layers.Embedding(30, 8, mask_zero=True)
        self.lstm = layers.LSTM(8, return_sequences=True)
        self.head = layers.Dense(1)

    def call(self, words):
        present = ops.cast(words > 0, "float32")[..., None]
        total = ops.sum(self.lstm(self.embed(words)) * present, axis=1)
        return self.head(total / ops.sum(present, axis=1))


model = Reviews()
model.compile("adam", "mse")
print(model.fit(tokens, np.ones(24), batch_size=8, shuffle=False, verbose=0).history)
