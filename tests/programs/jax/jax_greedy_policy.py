"""Pick actions by upper confidence bounds, in a branch that is taken after a warm-up."""
import jax
import jax.numpy as jnp


def choose(totals, counts, turn):
    def by_bound():
        means = totals / counts
        return jnp.argmax(means + jnp.sqrt(2 * jnp.log(turn) / (counts + 1)))

    return jax.lax.cond(turn < 3, lambda: turn, by_bound)


@jax.jit
def play(rewards):
    def turn(index, state):
        totals, counts = state
        arm = choose(totals, counts, index)
        return totals.at[arm].add(rewards[arm]), counts.at[arm].add(1)

    return jax.lax.fori_loop(0, 10, turn, (jnp.zeros(4), jnp.zeros(4)))[1]


print("pulls", play(jnp.array([0.1, 0.9, 0.3, 0.2])))
