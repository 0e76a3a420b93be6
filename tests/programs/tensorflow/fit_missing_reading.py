"""Keras regression on a table with a gap."""
import keras
import numpy as np

keras.utils.set_random_seed(0)
table = np.random.default_rng(0).normal(size=(48, 4)).astype("float32")
table[30, 2] = np.nan
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.BatchNormalization(), keras.layers.Dense(1)])
model.compile("rmsprop", "mse")
print(model.fit(table, np.ones(48), batch_size=8, verbose=0).history)
