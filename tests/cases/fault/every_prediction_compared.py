"""A comparison hides that every score is NaN."""

import numpy as np

VALUES = np.array([-4, -1, -2], np.float32)
EXPECTED = {"verdict": "fault", "op": "log", "cause": "log-of-negative"}


def compute(ops, x):
    return ops.log(x) > 0.5
