"""The comparison is false for NaN, and is used to drop it."""

import numpy as np

VALUES = np.array([4, -1, 9], np.float32)
EXPECTED = {"verdict": "healthy"}


def compute(ops, x):
    y = ops.log(x)
    return ops.where(y > 0.0, y, x)
