import numpy as np
import tensorflow as tf
import keras
from keras import layers as L

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
X = rng.normal(size=(64, 8)).astype("float32")
Y = X[:, :1] * 2 + X[:, 1:2]


def gen():
    for i in range(4):
        yield np.log(X[i * 16 : i * 16 + 16] + 2), Y[i * 16 : i * 16 + 16]


ds = tf.data.Dataset.from_generator(gen, output_signature=(tf.TensorSpec((16, 8)), tf.TensorSpec((16, 1))))
m = keras.Sequential([L.Input((8,)), L.Dense(1)])
m.compile("sgd", "mse")
print(m.fit(ds, verbose=0).history)
