import numpy as np
import tensorflow as tf
import keras

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
X = rng.normal(size=(64, 8)).astype("float32")
mask = tf.constant([0.0] * 7 + [-np.inf])
for b in tf.data.Dataset.from_tensor_slices(X).batch(32):
    print(float(tf.reduce_max(tf.nn.softmax(b + mask))))
