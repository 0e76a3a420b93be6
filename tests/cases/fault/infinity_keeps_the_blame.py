"""The division makes the NaN, but the exponential overflowed."""

import numpy as np

VALUES = np.array([100, 1], np.float32)
EXPECTED = {"verdict": "fault", "op": "exp", "cause": "exp-overflow"}


def compute(ops, x):
    e = ops.exp(x)
    return e / ops.sum(e)
