import numpy as np
import tensorflow as tf
import keras

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
X = rng.normal(size=(64, 8)).astype("float32")


@tf.function(jit_compile=True)
def go(x):
    return tf.argmax(tf.sqrt(x), 1)


print(go(X).numpy()[:5])
