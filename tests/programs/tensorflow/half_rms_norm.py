"""Float16 inference through an RMS norm."""
import tensorflow as tf


@tf.function
def normalise(x):
    power = tf.reduce_mean(tf.square(x), axis=-1, keepdims=True)
    return x * tf.math.rsqrt(power + 1e-3)


print(normalise(tf.constant([[1.0, 2.0, 3.0], [310.0, 5.0, 1.0]], tf.float16)).numpy())
