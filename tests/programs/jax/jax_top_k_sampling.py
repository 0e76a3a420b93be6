"""Sample tokens with a top-k mask in a compiled loop."""
import jax
import jax.numpy as jnp
import numpy as np

table = np.random.default_rng(0).normal(size=(10, 10)).astype(np.float32)


@jax.jit
def generate(key):
    def advance(token, key):
        logits = jnp.asarray(table)[token]
        logits = jnp.where(logits < jax.lax.top_k(logits, 3)[0][-1], -jnp.inf, logits)
        token = jax.random.categorical(key, logits)
        return token, (token, jax.nn.log_softmax(logits)[token])

    return jax.lax.scan(advance, 0, jax.random.split(key, 6))[1]


tokens, scores = generate(jax.random.key(0))
print("tokens", tokens, "score", float(scores.sum()))
