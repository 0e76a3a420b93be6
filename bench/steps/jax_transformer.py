"""Steps of a small causal Flax transformer with AdamW. It takes the arguments of jax_mlp.py."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax_training import serve

# A small vocabulary, or one matrix product would hide the cost of everything else.
VOCABULARY, LENGTH, WIDTH, LAYERS = 1024, 64, 128, 2


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        mask = nn.make_causal_mask(tokens)
        for _ in range(LAYERS):
            x += nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


if __name__ == "__main__":
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(8, LENGTH + 1))
    serve(Transformer(), jnp.asarray(tokens[:, :-1]), jnp.asarray(tokens[:, 1:]))
