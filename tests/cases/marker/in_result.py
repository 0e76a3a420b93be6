"""So may a NaN that it wrote, and has not computed with."""

import numpy as np

VALUES = np.array([0, 2], np.float32)
EXPECTED = {"verdict": "healthy"}


def compute(ops, x):
    return ops.where(x > 1.0, x, ops.like(x, np.nan))
