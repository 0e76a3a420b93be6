"""A float16 Keras classifier with dynamic loss scaling."""
import keras
import numpy as np

keras.utils.set_random_seed(0)
keras.mixed_precision.set_global_policy("mixed_float16")
x = np.random.default_rng(0).normal(size=(96, 8)).astype("float32") * 6
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(3, dtype="float32")])
optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), initial_scale=2.0**20)
model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(x, x[:, :3].argmax(1), batch_size=8, epochs=2, verbose=0)
assert optimizer.dynamic_scale.numpy() < 2.0**20
print(model.get_weights()[0].sum())
