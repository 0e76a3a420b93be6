"""Only a count leaves, after ops on integers alone."""

import numpy as np

VALUES = np.array([-4, -1, -2], np.float32)
EXPECTED = {"verdict": "fault", "op": "log", "cause": "log-of-negative"}


def compute(ops, x):
    return ops.sum(ops.integers(ops.log(x) > 0.5))
