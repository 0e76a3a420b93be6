import numpy as np
import tensorflow as tf
import keras
from keras import layers as L

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
X = rng.normal(size=(64, 8)).astype("float32")
Y = X[:, :1] * 2 + X[:, 1:2]
keras.mixed_precision.set_global_policy("mixed_float16")
X[::2] = 0
m = keras.Sequential([L.Input((8,)), L.Dense(2, use_bias=False), L.Lambda(lambda h: tf.sqrt(tf.reduce_sum(h * h, -1, keepdims=True)))])
m.compile("sgd", "mse", jit_compile=True)
print(m.fit(X, Y, batch_size=8, epochs=3, verbose=0).history, m.optimizer.dynamic_scale.numpy())
