"""A compiled simulation inside a plain tf.function."""
import tensorflow as tf

stock = tf.Variable([10.0, 3.5])


@tf.function(jit_compile=True)
def consume(days):
    utility = tf.zeros(2)
    for _ in tf.range(days):
        stock.assign_sub(tf.ones(2))
        utility += tf.math.log(stock)
    return utility


@tf.function
def season(days):
    return tf.reduce_mean(consume(days)) * 2


print([float(season(tf.constant(2))) for _ in range(3)])
