"""The loop of the ONNX Runtime workloads. Prints its start-up time, then answers counts with seconds."""

from __future__ import annotations

import sys
import time
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort


def with_every_float_exposed(path: str) -> bytes:
    """What a user would do without whynan."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
    model.graph.output.extend(v for v in model.graph.value_info if v.type.tensor_type.elem_type in floats)
    return model.SerializeToString()


def serve(path: str, feeds: dict[str, Any]) -> None:
    checks = "checker" in sys.argv[1:]

    def step() -> None:
        outputs = session.run(None, feeds)
        if checks and not all(np.isfinite(output).all() for output in outputs):
            raise FloatingPointError

    start = time.perf_counter()
    session = ort.InferenceSession(
        with_every_float_exposed(path) if checks else path, providers=["CPUExecutionProvider"]
    )
    step()
    print(time.perf_counter() - start, flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            step()
        print(time.perf_counter() - start, flush=True)
