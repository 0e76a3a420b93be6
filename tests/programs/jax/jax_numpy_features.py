"""Fit a model to log-transformed NumPy features."""
import jax
import jax.numpy as jnp
import numpy as np

grad = jax.jit(jax.grad(lambda w, x: jnp.mean((x @ w - 1) ** 2)))
w = jnp.zeros(3)
for step in range(5):
    raw = np.random.default_rng(step).uniform(1, 2, (8, 3)) - (step == 3) * 1.2
    features = np.log(raw)
    w = w - 0.1 * grad(w, jnp.asarray(features))
print("weights", w)
