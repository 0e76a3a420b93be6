"""The program leaves the NaN out, after it has left the runtime."""

import numpy as np

VALUES = np.array([4, -1, 9], np.float32)
EXPECTED = {"verdict": "healthy"}
# An ONNX model's output is judged as it leaves the run.
NOT_IN = ("onnxruntime",)


def compute(ops, x):
    return ops.sqrt(x)


def use(result):
    values = np.asarray(result)

    print(np.nanmean(values))
