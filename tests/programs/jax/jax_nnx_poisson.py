"""Fit counts with an NNX model whose rate passes through a ReLU."""
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

model = nnx.Linear(3, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)


def loss_fn(model, x, counts):
    rate = nnx.relu(model(x))[:, 0]
    return jnp.mean(rate - counts * jnp.log(rate))


@nnx.jit
def train_step(model, optimizer, x, counts):
    loss, grads = nnx.value_and_grad(loss_fn)(model, x, counts)
    optimizer.update(model, grads)
    return loss


for step in range(4):
    x = np.random.default_rng(step).uniform(1 - step, 2, (16, 3))
    loss = train_step(model, optimizer, x, np.full(16, 2.0))
print("final loss", float(loss))
