"""Gradient descent through a loop that is a tf.function of its own."""
import tensorflow as tf

start = tf.Variable([[0.0, 0.0], [1.0, 2.0]])


@tf.function
def travel(points):
    cost = 0.0
    for turn in tf.range(4):
        if turn % 2 == 0:
            cost += tf.reduce_sum(tf.sqrt(tf.reduce_sum(points**2, axis=1)))
        else:
            points = points * 0.5
    return cost


for _ in range(2):
    with tf.GradientTape() as tape:
        loss = travel(start)
    start.assign_sub(0.1 * tape.gradient(loss, start))
print(float(loss))
