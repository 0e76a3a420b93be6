"""Shrink groups of weights through a norm whose custom derivative is safe at zero."""
import jax
import jax.numpy as jnp


@jax.custom_jvp
def norm(w):
    return jnp.sqrt(jnp.sum(w * w, -1))


@norm.defjvp
def norm_jvp(primals, tangents):
    (w,), (dw,) = primals, tangents
    length = norm(w)
    direction = jnp.where(length[:, None] > 0, w / length[:, None], 0)
    return length, jnp.sum(direction * dw, -1)


@jax.jit
def train(w):
    def update(w, _):
        loss, grad = jax.value_and_grad(lambda w: jnp.sum((w[0] - 1) ** 2) + 0.1 * norm(w).sum())(w)
        return w - 0.1 * grad, loss

    return jax.lax.scan(update, w, length=20)


print("final loss", float(train(jnp.zeros((3, 2)))[1][-1]))
