"""The program tests for its gaps, and fills them."""

import numpy as np

VALUES = np.array([4, -1, -2, -3], np.float32)
EXPECTED = {"verdict": "healthy"}


def compute(ops, x):
    y = ops.sqrt(x)
    return ops.where(ops.isnan(y), ops.like(x, 0.0), y)
