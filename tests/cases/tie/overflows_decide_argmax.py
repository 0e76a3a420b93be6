"""Two different scores have become equal."""

import numpy as np

VALUES = np.array([100, 200, 1], np.float32)
EXPECTED = {"verdict": "warning", "op": "exp", "cause": "exp-overflow"}


def compute(ops, x):
    return ops.argmax(ops.exp(x))
