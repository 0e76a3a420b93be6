"""tanh gives for an infinity what it gives for any large number."""

import numpy as np

VALUES = np.array([100, 1], np.float32)
EXPECTED = {"verdict": "healthy"}


def compute(ops, x):
    return ops.tanh(ops.exp(x))
