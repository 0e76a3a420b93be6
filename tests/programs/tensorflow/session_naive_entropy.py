"""Softmax regression in a v1 session, with reference variables."""
import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
x = tf.placeholder(tf.float32, [None, 4])
y = tf.placeholder(tf.float32, [None, 3])
weights = tf.Variable(np.eye(4, 3, dtype="float32"))
probabilities = tf.nn.softmax(tf.matmul(x, weights))
loss = -tf.reduce_sum(y * tf.log(probabilities))
train = tf.train.GradientDescentOptimizer(0.01).minimize(loss)
rng = np.random.default_rng(0)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(3):
        feed = {x: rng.uniform(0, 255, (16, 4)), y: np.eye(3)[rng.integers(0, 3, 16)]}
        print(session.run([train, loss], feed)[1])
