"""It leaves the NaN out of the mean, but shows it too."""

import numpy as np

VALUES = np.array([4, -1, 9], np.float32)
EXPECTED = {"verdict": "warning", "op": "sqrt", "cause": "sqrt-of-negative"}
# An ONNX model's output is judged as it leaves the run.
NOT_IN = ("onnxruntime",)


def compute(ops, x):
    return ops.sqrt(x)


def use(result):
    values = np.asarray(result)
    print(np.nanmean(values), values)
