import tensorflow as tf
import keras

keras.utils.set_random_seed(0)
v1 = tf.compat.v1
v1.disable_eager_execution()
v1.disable_control_flow_v2()
w = v1.get_variable("w", initializer=1.0)


def body(i, h):
    return i + 1, tf.exp(h * w)


_, h = v1.while_loop(lambda i, h: i < 6, body, (0, 1.0))
op = v1.train.GradientDescentOptimizer(0.1).minimize(h)
with v1.train.MonitoredTrainingSession() as s:
    s.run([op, h])
    print(s.run(w))
