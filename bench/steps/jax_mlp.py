"""Steps of a small Flax MLP with AdamW. `checker` turns on JAX's checks; `donate` donates weights."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax_training import serve

if __name__ == "__main__":
    random = np.random.default_rng(0)
    model = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(256), nn.relu, nn.Dense(10)])
    serve(
        model,
        jnp.asarray(random.normal(size=(64, 128)), jnp.float32),
        jnp.asarray(random.integers(10, size=64)),
    )
