"""Train a regression with apply_if_finite, which drops one corrupt batch."""
import jax
import jax.numpy as jnp
import numpy as np
import optax

optimizer = optax.apply_if_finite(optax.sgd(0.1), max_consecutive_errors=3)


@jax.jit
def update(w, state, x):
    loss, grad = jax.value_and_grad(lambda w: jnp.mean((jnp.log(x) @ w - 1) ** 2))(w)
    updates, state = optimizer.update(grad, state)
    return optax.apply_updates(w, updates), state, loss


w = jnp.ones(3)
state = optimizer.init(w)
for step in range(6):
    x = np.random.default_rng(step).uniform(1, 2, (8, 3))
    x[0, 0] *= -1 if step == 2 else 1
    w, state, loss = update(w, state, x)
print("final loss", float(loss))
