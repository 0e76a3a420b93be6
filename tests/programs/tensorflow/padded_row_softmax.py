"""Eager attention pooling."""
import numpy as np
import tensorflow as tf

scores = tf.random.stateless_normal((3, 5), (0, 0))
bias = tf.where(tf.sequence_mask([5, 0, 2], 5), 0.0, -np.inf)
weights = tf.nn.softmax(scores + bias)
print(np.asarray(tf.reduce_sum(weights * scores, axis=1)))
