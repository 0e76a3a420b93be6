"""The loop of the TensorFlow workloads. Prints its first step's time, then answers counts with seconds."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


def serve(build: Callable[[], keras.Model], inputs: Any, targets: Any) -> None:
    """The arguments `eager` and `checker` turn off tf.function, and turn on enable_check_numerics."""
    if "checker" in sys.argv[1:]:
        tf.debugging.enable_check_numerics()
    keras.utils.set_random_seed(0)
    model = build()
    optimizer = keras.optimizers.Adam(1e-5)

    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    run = step if "eager" in sys.argv[1:] else tf.function(step)
    batch = tf.constant(inputs), tf.constant(targets)
    start = time.perf_counter()
    run(*batch)
    print(time.perf_counter() - start, flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            run(*batch)
        print(time.perf_counter() - start, flush=True)
