"""A price model fed by tf.data."""
import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
prices = np.random.default_rng(0).uniform(1, 50, (40, 3)).astype("float32")
prices[27, 1] = -4


def features(row):
    return tf.math.log(row), tf.reduce_mean(row)


batches = tf.data.Dataset.from_tensor_slices(prices).map(features).batch(8).prefetch(2)
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile("adam", "mae")
print(model.fit(batches, verbose=0).history)
