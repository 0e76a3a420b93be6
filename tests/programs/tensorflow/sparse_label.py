import numpy as np
import tensorflow as tf
import keras

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
X = rng.normal(size=(64, 8)).astype("float32")


@tf.function(jit_compile=True)
def go(x, y):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, x))


print(go(X, np.arange(64) % 9).numpy())
