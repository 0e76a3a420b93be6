"""A v1 autoencoder with a loop and a cond, whose decoder is also run alone."""
import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
tf.disable_control_flow_v2()
x = tf.placeholder(tf.float32, [None, 4])
training = tf.placeholder_with_default(False, [])
code = tf.tanh(tf.matmul(x, tf.get_variable("encode", [4, 2], initializer=tf.ones_initializer())))
noisy = tf.cond(training, lambda: code * 0.9, lambda: code)
_, refined = tf.while_loop(lambda i, z: i < 3, lambda i, z: (i + 1, tf.sin(z)), [0, noisy])
decoded = tf.matmul(refined, tf.get_variable("decode", [2, 4], initializer=tf.ones_initializer()))
loss = tf.reduce_mean(tf.square(decoded - x))
train = tf.train.AdamOptimizer(0.01).minimize(loss, tf.train.get_or_create_global_step())
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(4):
        print(session.run([loss, train], {x: np.eye(4), training: True})[0])
    print(session.run(decoded, {code: np.ones((1, 2))}), session.run([code, loss], {x: np.eye(4)}))
