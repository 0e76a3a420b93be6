"""A graph that checks its numbers."""
import tensorflow as tf


@tf.function
def rates(clicks, views):
    ratio = clicks / views
    return tf.debugging.check_numerics(ratio * 100, "rate")


try:
    print(rates(tf.constant([1.0, 0.0]), tf.constant([4.0, 0.0])))
except tf.errors.InvalidArgumentError:
    print("stopped")
