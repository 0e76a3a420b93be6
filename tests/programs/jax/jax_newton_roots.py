"""Solve x log x = c for several c by Newton's method."""
import jax
import jax.numpy as jnp


def solve(c):
    def improve(state):
        x, count = state
        log_x = jnp.log(x)
        return x - (x * log_x - c) / (log_x + 1), count + 1

    return jax.lax.while_loop(lambda s: (s[1] < 20) & (s[0] != 1.0), improve, (0.9, 0))[0]


print("roots", jax.jit(jax.vmap(solve))(jnp.array([0.5, 2.0, -0.45])))
