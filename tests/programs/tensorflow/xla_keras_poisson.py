"""A Poisson regression that Keras compiles with XLA."""
import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
x[17] = 400


def poisson(counts, log_rate):
    return keras.ops.exp(log_rate) - counts * log_rate


model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
model.compile("adam", poisson, jit_compile=True)
print(model.fit(x, np.ones((32, 1)), batch_size=8, shuffle=False, verbose=0).history)
