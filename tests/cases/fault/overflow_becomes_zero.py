"""The sum of squares overflows, and dividing by it gives zeros."""

import numpy as np

VALUES = np.array([1e20, 2e20], np.float32)
EXPECTED = {"verdict": "fault", "op": "mul", "cause": "absorbed-overflow"}


def compute(ops, x):
    return x / ops.sqrt(ops.sum(x * x))
