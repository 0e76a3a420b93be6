"""The result is finite, and means nothing."""

import numpy as np

VALUES = np.array([4, -1, 2], np.float32)
EXPECTED = {"verdict": "fault", "op": "log", "cause": "log-of-negative"}


def compute(ops, x):
    return ops.argmax(ops.log(x) + x)
