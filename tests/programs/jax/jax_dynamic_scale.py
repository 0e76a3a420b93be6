"""Train in float16 with Flax's dynamic loss scale, which starts too high."""
import jax
import jax.numpy as jnp
import numpy as np
from flax.training.dynamic_scale import DynamicScale

x = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float16)


def loss_fn(w):
    return jnp.mean(((x @ w.astype(jnp.float16)).astype(jnp.float32) - 3) ** 2)


@jax.jit
def update(w, scale):
    scale, is_finite, loss, grad = scale.value_and_grad(loss_fn)(w)
    return jnp.where(is_finite, w - 0.05 * grad, w), scale, loss


w, scale = jnp.ones(4), DynamicScale(scale=2.0**19)
for step in range(10):
    w, scale, loss = update(w, scale)
print("final loss", float(loss), "scale", float(scale.scale))
