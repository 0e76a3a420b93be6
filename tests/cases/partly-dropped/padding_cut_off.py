"""The last row is padding, and is cut off by a length that only the run knows."""

import numpy as np

VALUES = np.array([4, 2, 0], np.float32)
EXPECTED = {"verdict": "warning", "op": "div", "cause": "zero-over-zero"}
# An ONNX model's output is judged as it leaves the run.
NOT_IN = ("onnxruntime",)


def compute(ops, x):
    return ops.tanh(x) / x


def use(result):
    values = np.asarray(result)
    print(values[: np.count_nonzero(VALUES)])
