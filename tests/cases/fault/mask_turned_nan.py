"""A deliberate infinity is never the culprit."""

import numpy as np

VALUES = np.array([0, 2], np.float32)
EXPECTED = {"verdict": "fault", "op": "mul", "cause": "mask-turned-nan"}


def compute(ops, x):
    return ops.where(x > 1.0, x, ops.like(x, -np.inf)) * x
