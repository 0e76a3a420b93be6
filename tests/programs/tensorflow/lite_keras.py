import tensorflow as tf
import keras
from keras import layers as L

keras.utils.set_random_seed(0)
m = keras.Sequential([L.Input((8,)), L.Dense(1)])
b = tf.lite.TFLiteConverter.from_keras_model(m).convert()
print(len(b))
