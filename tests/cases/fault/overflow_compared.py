"""Nobody means an overflow to count as false, even in some rows."""

import numpy as np

VALUES = np.array([100, 1, 2], np.float32)
EXPECTED = {"verdict": "fault", "op": "exp", "cause": "exp-overflow"}


def compute(ops, x):
    e = ops.exp(x)
    return e / (e + x) > 0.5
