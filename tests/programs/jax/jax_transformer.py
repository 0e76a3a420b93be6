"""Train a Flax transformer with Optax on sentences that are padded on the right."""
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

VOCABULARY, LENGTH, WIDTH = 12, 8, 16


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        q, k, v = jnp.split(nn.Dense(3 * WIDTH)(x), 3, axis=-1)
        scores = jnp.einsum("bqd,bkd->bqk", q, k) / WIDTH**0.5
        weights = jax.nn.softmax(jnp.where(mask, scores, -jnp.inf))
        return nn.Dense(WIDTH)(weights @ v)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        mask = jnp.tril(jnp.ones((LENGTH, LENGTH), bool)) & (tokens > 0)[:, None, :]
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        for layer in range(2):
            x += Attention(name=f"attention_{layer}")(nn.LayerNorm()(x), mask)
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(VOCABULARY)(x)


def loss_fn(params, tokens):
    losses = optax.softmax_cross_entropy_with_integer_labels(model.apply(params, tokens), jnp.roll(tokens, -1, 1))
    return jnp.mean(losses, where=tokens > 0)


@jax.jit(donate_argnums=(0, 1))
def train_step(params, state, tokens):
    loss, grads = jax.value_and_grad(loss_fn)(params, tokens)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


model = Transformer()
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))
rng = np.random.default_rng(0)
shapes = jax.eval_shape(model.init, jax.random.key(0), np.ones((4, LENGTH), int))
params = jax.tree.map(lambda leaf: jnp.asarray(rng.normal(0, 0.2, leaf.shape), leaf.dtype), shapes)
state = jax.jit(optimizer.init)(params)
for step in range(4):
    tokens = rng.integers(1, VOCABULARY, (4, LENGTH))
    tokens[0, LENGTH - step :] = 0
    params, state, loss = train_step(params, state, tokens)
print("final loss", float(loss))
