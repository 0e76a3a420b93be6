"""An entropy with a gradient of its own."""
import tensorflow as tf


@tf.custom_gradient
def entropy(p):
    def gradient(upstream):
        return -upstream * (tf.math.log(p) + 1)

    return -tf.reduce_sum(tf.math.xlogy(p, p)), gradient


shares = tf.Variable([0.5, 0.5, 0.0])


@tf.function
def step():
    with tf.GradientTape() as tape:
        loss = -entropy(shares * 1.0)
    shares.assign_sub(0.1 * tape.gradient(loss, shares))
    return loss


print([float(step()) for _ in range(3)])
