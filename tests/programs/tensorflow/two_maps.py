import numpy as np
import tensorflow as tf
import keras

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
X = rng.normal(size=(64, 8)).astype("float32")


def a(x):
    return tf.math.log(x + 1.0)


def b(x):
    return tf.math.log(x + 10.0)


d1 = tf.data.Dataset.from_tensor_slices(X).map(a).batch(64)
d2 = tf.data.Dataset.from_tensor_slices(X).map(b).batch(64)
for u, v in zip(d1, d2):
    print(float(tf.reduce_mean(u)), float(tf.reduce_mean(v)))
