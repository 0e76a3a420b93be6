"""Replays of runs whose outputs are fine, for models in which harm can hide from outputs and probes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from whynan._core import Step
from whynan._onnxruntime.interpreter import Inputs, Iteration
from whynan._onnxruntime.slots import Slot

# Of the largest output. It allows for rounding to float16 after every node.
_TOLERANCE = 0.02
_HAVE_POLES = ("Div", "Log", "Reciprocal")


class Scout:
    """Looks at a replay without recording it."""

    def __init__(self) -> None:
        self.met_non_finite = False
        self.met_birth = False
        self.met_overflow = False

    def loaded(self, name: str, slot: Slot) -> None:
        self.met_non_finite |= not slot.is_finite()

    def ran(
        self,
        step: Step,
        at: Iteration,
        inputs: Inputs,
        outputs: list[Slot],
        run: Callable[[Inputs], list[Slot]],
    ) -> None:
        for slot in outputs:
            if slot.is_finite():
                continue
            self.met_non_finite = True
            if step.op_type != "ConstantOfShape" and all(given.is_finite() for given in inputs if given):
                self.met_birth = True
                is_pole = step.op_type in _HAVE_POLES and slot.type != "tensor(float16)"
                self.met_overflow |= not is_pole and is_float(slot) and bool(np.isinf(slot.data).any())

    def moved(self, step: Step, at: Iteration, op: str, inputs: list[Slot], output: Slot) -> None:
        self.met_non_finite |= not output.is_finite()


def is_float(slot: Slot) -> bool:
    return isinstance(slot.data, np.ndarray) and slot.data.dtype.kind == "f"


def agree(real: Sequence[Slot], replayed: Inputs) -> bool:
    """Whether the runtime gave what the replay did, and so met the same values on its way."""

    def is_close(slot: Slot, twin: Slot | None) -> bool:
        if twin is None or not isinstance(slot.data, np.ndarray):
            return twin is not None and twin.is_finite()
        if not is_float(slot) or slot.data.shape != twin.data.shape:
            return np.array_equal(slot.data, twin.data)
        size = np.abs(slot.data, dtype=np.float64).max(initial=0, where=np.isfinite(slot.data))
        return bool(np.allclose(slot.data, twin.data, 0, _TOLERANCE * size, equal_nan=True))

    return all(map(is_close, real, replayed))
