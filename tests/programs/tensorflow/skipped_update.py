"""A training step that skips an update whose gradients are not finite."""
import tensorflow as tf

weight = tf.Variable(1.0)


@tf.function
def step(counts):
    with tf.GradientTape() as tape:
        loss = tf.square(weight * tf.reduce_sum(counts**2) / tf.reduce_sum(counts) - 1)
    gradient = tape.gradient(loss, weight)
    if tf.math.is_finite(gradient):
        weight.assign_sub(0.01 * gradient)


for batch in ([1.0, 2.0], [0.0, 0.0], [2.0, 1.0], [1.0, 1.0]):
    step(tf.constant(batch))
print(weight.numpy())
