"""JAX functions that lose digits on the line marked `born`, or on none. Run, it prints a verdict for each."""

import contextlib
import functools
import hashlib
import json
import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import whynan

HALF = jnp.bfloat16


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def eager_total():
    total, term = jnp.zeros((), HALF), jnp.asarray(0.7, HALF)
    for _ in range(600):
        total = total + term  # born
    return total


def donated_total_with_static_arguments():
    @functools.partial(jax.jit, donate_argnums=1, static_argnums=0)
    def gather(power, total, weight, term):
        return total + weight * term**power  # born

    total, term = jnp.zeros(4, HALF), jnp.ones(4, HALF)
    for _ in range(500):
        old, total = total, gather(2, total, 1.0, term)
        assert old.is_deleted()
    return total


def cancellation():
    @jax.jit
    def variance(x):
        return jnp.mean(x * x) - jnp.mean(x) ** 2  # born

    return variance(normal(256) + 10_000)


def in_scan():
    def advance(clock, tick):
        clock = clock + tick  # born
        return clock, clock

    return lax.scan(advance, jnp.float32(2**24), jnp.full(100, 0.9))[1] - 2**24


def in_branch_of_while():
    def advance(state):
        count, total = state
        return count + 1, lax.cond(count > 2, lambda: total + 0.6, lambda: total)  # born

    return lax.while_loop(lambda state: state[0] < 500, advance, (0, jnp.zeros((), HALF)))[1]


class Rotary(nn.Module):
    @nn.compact
    def __call__(self, x, positions):
        rates = jnp.asarray(100.0 ** -np.linspace(0, 1, 8), x.dtype)
        angle = positions.astype(x.dtype)[:, None] * rates  # born
        return x * jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], -1)


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x, positions):
        hidden = nn.Dense(16, dtype=HALF)(x)
        return nn.Dense(4, dtype=HALF)(Rotary(name="rotary")(hidden, positions))


def rotary_angle():
    weights = {"Dense_0": {"kernel": normal(8, 16), "bias": normal(16)}}
    weights["Dense_1"] = {"kernel": normal(16, 4), "bias": normal(4)}
    return jax.jit(Encoder().apply)({"params": weights}, normal(32, 8), np.arange(4001, 4033))


@jax.custom_vjp
def square(x):
    return x * x


def slope_by_difference(x, cotangent):
    return (cotangent * ((x + 1e-3) ** 2 - x**2) / 1e-3,)  # born


square.defvjp(lambda x: (x * x, x), slope_by_difference)


def gradient_that_is_not_read(transform):
    weights = jnp.asarray(normal(32) + 30_000)
    transform(lambda w: w - 1e-6 * jax.grad(lambda w: square(w).mean())(w))(weights).block_until_ready()
    return 0


def backward_under_jit():
    return gradient_that_is_not_read(jax.jit)


def backward_eagerly():
    return gradient_that_is_not_read(lambda function: function)


def lost_updates():
    @jax.jit
    def step(weights, x):
        gradient = jax.grad(lambda w: ((x @ w - 3).astype(np.float32) ** 2).mean())(weights)
        return weights - 1e-4 * gradient  # born

    weights, x = jnp.ones(4, HALF), jnp.full((8, 4), 0.5, HALF) + jnp.eye(8, 4, dtype=HALF) * 2
    for _ in range(300):
        weights = step(weights, x)
    return weights - 1


def without_jit():
    with jax.disable_jit():
        x = jnp.asarray(normal(16)) * 1e-8
        return (jnp.exp(x) - 1) * 1e8  # born


def healthy_mixed_training():
    def loss_of(weights, tokens, key):
        table, head = (weight.astype(HALF) for weight in weights)
        hidden = jax.nn.relu(table[tokens]) * jax.random.bernoulli(key, 0.9, (len(tokens), 16))
        logits = (hidden @ head).astype(np.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[::-1]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights, state, tokens, key):
        loss, gradients = jax.value_and_grad(loss_of)(weights, tokens, key)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, changes), state, loss

    optimizer, key = optax.adam(0.02), jax.random.key(0)
    weights = [jnp.asarray(normal(20, 16)), jnp.asarray(normal(16, 20) / 4)]
    state, losses = optimizer.init(weights), []
    for index in range(15):
        weights, state, loss = step(weights, state, np.arange(20), jax.random.fold_in(key, index))
        losses.append(float(loss))
    return np.concatenate([losses, *map(np.ravel, weights)])


def healthy_factors():
    """Ties leave the pivots, the signs and a basis to the last bits."""

    @jax.jit
    def factors(x):
        basis, _ = jnp.linalg.qr(x)
        matrix = (basis * jnp.array([1, 1, 1, 2, 3, 4.0])) @ basis.T
        tied = (2 * jnp.tri(6) - 1) * jnp.diag(matrix @ jnp.linalg.inv(matrix))[:, None]
        return jnp.linalg.eigh(matrix)[1], jnp.linalg.svd(matrix)[0], jnp.linalg.solve(tied, x)

    return np.stack([np.asarray(part) for seed in range(3) for part in factors(normal(6, 6, seed=seed))])


def healthy_callbacks():
    calls = []

    @jax.jit
    def told(x):
        jax.debug.callback(calls.append, x)
        return x / 3

    asked = jax.jit(lambda x: jax.pure_callback(lambda x: calls.append(x) or x, x, x) / 3)
    result = asked(told(jnp.ones(3))).block_until_ready()
    jax.effects_barrier()
    assert len(calls) == 2
    return result


CASES = [
    *(eager_total, donated_total_with_static_arguments, cancellation, in_scan, in_branch_of_while),
    *(rotary_angle, backward_under_jit, backward_eagerly, lost_updates, without_jit),
    *(healthy_mixed_training, healthy_factors, healthy_callbacks),
]

if __name__ == "__main__":
    reports = {}
    if os.path.exists("reductions"):
        os.environ["WHYNAN_JAX_REDUCTIONS"] = "1"
    for case in CASES:
        with contextlib.nullcontext() if os.path.exists("unwatched") else whynan.watch() as run:
            result = np.asarray(case())
        assert not jax.config.jax_enable_x64
        reports[case.__name__] = (run.to_dict() if run else {}) | {
            "bits": hashlib.sha1(result.tobytes()).hexdigest()
        }
    print(json.dumps(reports))
