"""A loss that overflows on the way to a result that fits."""

import numpy as np

VALUES = np.array([100, 1], np.float32)
EXPECTED = {"verdict": "fault", "op": "cosh", "cause": "exp-overflow"}


def compute(ops, x):
    return ops.sum(ops.log(ops.cosh(x) + x))
