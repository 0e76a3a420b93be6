"""The NaN is in the branch that the select leaves out."""

import numpy as np

VALUES = np.array([4, -1], np.float32)
EXPECTED = {"verdict": "healthy"}


def compute(ops, x):
    return ops.where(x > 0.0, ops.log(x), x)
