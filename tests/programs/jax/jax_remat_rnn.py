"""Train a recurrent cell that normalises its state, with rematerialisation."""
import jax
import jax.numpy as jnp
import numpy as np


@jax.checkpoint
def cell(w, state, x):
    state = jnp.tanh(state @ w + x)
    size = jnp.sqrt(jnp.sum(state**2))
    return state, size


def loss_fn(w, xs):
    _, sizes = jax.lax.scan(lambda state, x: cell(w, state, x), jnp.zeros(3), xs)
    return jnp.mean((sizes - 1) ** 2)


update = jax.jit(lambda w, xs: w - 0.1 * jax.grad(loss_fn)(w, xs), donate_argnums=0)
w = jnp.eye(3) * 0.5
for step in range(4):
    xs = np.random.default_rng(step).normal(size=(6, 3))
    xs[: step // 2] = 0
    w = update(w, xs)
print("trained")
