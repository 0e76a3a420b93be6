"""The bound stands in for a value that did not fit."""

import numpy as np

VALUES = np.array([3e20, 2], np.float32)
EXPECTED = {"verdict": "warning", "op": "mul", "cause": "clamped-overflow"}


def compute(ops, x):
    return ops.minimum(x * x, ops.like(x, 3e38))
