"""Normalise float16 activations by their root mean square."""
import jax
import jax.numpy as jnp


@jax.jit
def rms_norm(x):
    power = jnp.mean(x * x, axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(power + 1e-3)


activations = jnp.linspace(1, 400, 32, dtype=jnp.float16).reshape(4, 8)
print("final output", float(rms_norm(activations).sum()))
