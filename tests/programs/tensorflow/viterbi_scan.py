"""Viterbi scores in log space with tf.scan."""
import tensorflow as tf

transitions = tf.math.log(tf.constant([[0.6, 0.4, 0.0], [0.0, 0.5, 0.5], [0.0, 0.0, 1.0]]))
best = tf.Variable(float("-inf"), trainable=False)


@tf.function
def decode(emissions):
    start = tf.math.log(tf.one_hot(0, 3))
    scores = tf.scan(lambda last, now: tf.reduce_max(last[:, None] + transitions, axis=0) + now, emissions, start)
    best.assign(tf.maximum(best, tf.reduce_logsumexp(scores[-1])))
    return tf.argmax(scores, axis=1)


print(decode(tf.random.stateless_normal((9, 3), (1, 2))).numpy(), best.numpy())
