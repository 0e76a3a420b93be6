"""Fit distances through a square root with a hand-written backward pass."""
import jax
import jax.numpy as jnp


@jax.custom_vjp
def root(x):
    return jnp.sqrt(x)


def root_backward(y, g):
    return (g / (2 * y),)


root.defvjp(lambda x: (jnp.sqrt(x),) * 2, root_backward)


def stress(points):
    distances = root(jnp.sum((points[:, None] - points[None]) ** 2, -1))
    return jnp.mean((distances - 1) ** 2)


points = jnp.arange(8.0).reshape(4, 2)
for step in range(3):
    points -= 0.1 * jax.jit(jax.grad(stress))(points)
print("points", points)
