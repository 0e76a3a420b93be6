import numpy as np
import tensorflow as tf
import keras

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
X = rng.normal(size=(64, 8)).astype("float32")


def f(x):
    return tf.math.log(x)


@tf.function
def go(x):
    return tf.reduce_sum(tf.py_function(f, [x * 2], tf.float32) + 1)


print(go(X).numpy())
