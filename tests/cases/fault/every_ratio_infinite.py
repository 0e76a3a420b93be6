"""A table with no finite entry is no metric."""

import numpy as np

VALUES = np.array([0, 0], np.float32)
EXPECTED = {"verdict": "fault", "op": "div", "cause": "division-by-zero"}


def compute(ops, x):
    return (x + 1.0) / x
