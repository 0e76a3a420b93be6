"""Serves a SavedModel."""
import tensorflow as tf


class Matcher(tf.Module):
    def __init__(self):
        self.classes = tf.Variable(tf.eye(3))

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def __call__(self, x):
        return tf.argmax((x / tf.reduce_sum(x, axis=1, keepdims=True)) @ self.classes, axis=1)


tf.saved_model.save(Matcher(), "matcher")
served = tf.saved_model.load("matcher")
print(served(tf.constant([[1.0, 2.0, 0.0], [0.0, 0.0, 0.0]])).numpy())
