"""Nothing of the data is left."""

import numpy as np

VALUES = np.array([-4, -1, -2], np.float32)
EXPECTED = {"verdict": "warning", "op": "sqrt", "cause": "hidden-by-nan-to-num"}


def compute(ops, x):
    y = ops.sqrt(x)
    return ops.where(ops.isnan(y), ops.like(x, 0.0), y)
