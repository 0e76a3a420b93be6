"""A computed NaN that is printed."""

import numpy as np

VALUES = np.array([4, -1], np.float32)
EXPECTED = {"verdict": "fault", "op": "sqrt", "cause": "sqrt-of-negative"}


def compute(ops, x):
    return ops.sqrt(x) + 1.0
