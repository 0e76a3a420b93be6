"""Runs single nodes of a model, on the CPU provider and with no optimisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort  # type: ignore[import-untyped]

from whynan import _core
from whynan._onnxruntime.model import Model
from whynan._onnxruntime.slots import NUMPY_TYPES, Slot

_FATAL_ONLY = 4
_MAX_KERNELS = 2048


class OwnSession(ort.InferenceSession):  # type: ignore[misc]
    """The hooks leave these alone."""


class Kernel:
    def __init__(self, model: bytes, libraries: Sequence[str]) -> None:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = False  # or each kernel would keep its largest output's memory
        options.log_severity_level = _FATAL_ONLY
        for library in libraries:
            options.register_custom_ops_library(library)
        self._session = OwnSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)
        self._types = [output.type for output in self._session.get_outputs()]
        self._fits_numpy = all(type in NUMPY_TYPES or not type.startswith("tensor") for type in self._types)
        self._quiet = ort.RunOptions()
        self._quiet.log_severity_level = _FATAL_ONLY

    def run(self, feeds: dict[str, Any]) -> list[Slot]:
        if self._fits_numpy:
            outputs = self._session.run(None, feeds, self._quiet)
            return [Slot(data, type) for data, type in zip(outputs, self._types, strict=True)]
        wrapped = {name: _as_ort_value(data) for name, data in feeds.items()}
        outputs = self._session.run_with_ort_values(None, wrapped, self._quiet)
        return [Slot(data, type) for data, type in zip(outputs, self._types, strict=True)]


def _as_ort_value(data: Any) -> Any:
    is_array = isinstance(data, np.ndarray)
    return ort.OrtValue.ortvalue_from_numpy(np.asarray(data, order="C")) if is_array else data


class Kernels:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._kernels: dict[bytes, Kernel | None] = {}
        self.made = 0

    def run(self, program: _core.Program, step: _core.Step, inputs: Sequence[Slot | None]) -> list[Slot]:
        """`inputs` are the step's, and then its captures. Omitted outputs have no slot."""
        if step.op_type == "Dropout" and len(inputs) > 2:
            inputs = [*inputs[:2], None]  # in training mode, it would draw from the program's generator
        model = program.one_node_model(step, [slot.type if slot else "" for slot in inputs])
        if model not in self._kernels:
            if len(self._kernels) == _MAX_KERNELS:
                self._kernels.clear()
            self.made += 1
            try:
                self._kernels[model] = Kernel(model, self._model.extras.libraries)
            except Exception:  # the runtime's errors have no common base
                self._kernels[model] = None
        if (kernel := self._kernels.get(model)) is None:
            raise NotImplementedError(f"the CPU provider cannot run {step.op_type} alone")
        names = step.model_inputs()
        results = kernel.run(
            {
                name: slot.data
                for name, slot in zip(names, inputs, strict=True)
                if slot and slot.data is not None
            }
        )
        if step.op_type == "Erf" and inputs[0] and inputs[0].has_nan():  # ONNX Runtime 1.23 drops it
            given = inputs[0].data
            return [Slot(np.where(np.isnan(given), given, results[0].data), results[0].type)]
        return results

    def load(self, name: str, stored: _core.Stored) -> Slot:
        dtype = NUMPY_TYPES.get(stored.type)
        if name in self._model.extras.initializers:
            return Slot(self._model.extras.initializers[name], stored.type)
        if dtype is None or not stored.is_raw:
            return Kernel(stored.model(self._model.read(stored) if stored.file else b""), ()).run({})[0]
        elements = np.frombuffer(self._model.read(stored), dtype, math.prod(stored.shape))
        return Slot(elements.reshape(stored.shape), stored.type)
