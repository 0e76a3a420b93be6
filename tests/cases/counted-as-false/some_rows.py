"""Only the author knows whether NaN was meant to count as false."""

import numpy as np

VALUES = np.array([4, -1, 9], np.float32)
EXPECTED = {"verdict": "warning", "op": "log", "cause": "log-of-negative"}


def compute(ops, x):
    return ops.log(x) > 0.5
