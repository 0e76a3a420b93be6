"""Attention with a literal mask, trained in a function that XLA compiles."""
import tensorflow as tf

tf.random.set_seed(0)
x = tf.random.normal((4, 6, 8))
project = tf.Variable(tf.random.normal((8, 8)) * 0.1)


@tf.function(jit_compile=True)
def step():
    with tf.GradientTape() as tape:
        scores = tf.matmul(x @ project, x, transpose_b=True)
        scores = tf.where(tf.linalg.band_part(tf.ones((6, 6)), -1, 0) > 0, scores, float("-inf"))
        loss = tf.reduce_mean(tf.square(tf.nn.softmax(scores) @ x - x))
    project.assign_sub(0.1 * tape.gradient(loss, project))
    return loss, scores


for _ in range(6):
    loss, scores = step()
print(float(loss), scores.numpy().min())
