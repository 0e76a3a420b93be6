"""A float16 metric-learning model whose distances include each point's own."""
import keras
import numpy as np
from keras import ops

keras.utils.set_random_seed(0)
keras.mixed_precision.set_global_policy("mixed_float16")


class Spread(keras.layers.Layer):
    def call(self, points):
        squared = ops.sum(ops.square(points[:, None] - points[None]), axis=-1)
        return ops.mean(ops.sqrt(squared), axis=-1, keepdims=True)


model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(4), Spread()])
model.compile("sgd", "mse")
x = np.random.default_rng(0).normal(size=(32, 5))
print(model.fit(x, np.ones(32), batch_size=8, verbose=0).history)
