import numpy as np
import tensorflow as tf
import keras

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
X = rng.normal(size=(64, 8)).astype("float32")


def prep(x):
    return tf.math.log(x + 2)


ds = tf.data.Dataset.from_tensor_slices(X).map(lambda x: x * 1.1).map(prep).batch(16)


@tf.function
def total(ds):
    s = 0.0
    for b in ds:
        s += tf.reduce_sum(b)
    return s


print(total(ds).numpy())
