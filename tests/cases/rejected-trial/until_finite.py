"""A loop looks at each result, and leaves only with a finite one."""

import numpy as np

VALUES = np.array([-4, -1], np.float32)
EXPECTED = {"verdict": "warning", "op": "sqrt", "cause": "sqrt-of-negative"}
# An ONNX model's output is judged as it leaves the run.
NOT_IN = ("onnxruntime",)


def compute(ops, x):
    return ops.sqrt(x)


def use(result):
    for trial in (result, VALUES):
        if np.isfinite(np.asarray(trial)).all():
            break
