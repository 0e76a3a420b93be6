"""Tells the recorder of each step of a replay."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from whynan import _core
from whynan._core import SAFE_TO_SQUARE, Place, Role, Sink, Step, Value, recorder, size_of, values
from whynan._onnxruntime.norms import result_if_overflowed
from whynan._onnxruntime.slots import Inputs, Slot
from whynan._stacks import Line, define_stack, line_of, outside_frames
from whynan._values import Rerun, rerun_by

Lines = tuple[Line, ...]
Iteration = tuple[int, ...]
Move = Callable[[list[Any]], Any]  # from arrays to an array

_WIDER_TYPES = {"tensor(double)": np.float64, "tensor(float)": np.float32}
_SWALLOW_NAN = ("FusedConv", "GRU", "GlobalMaxPool", "LSTM", "MaxPool", "RNN", "ReduceMax", "ReduceMin")


def current_lines() -> Lines:
    return tuple(map(line_of, outside_frames()))


@lru_cache(1 << 16)
def stack_at(lines: Lines, name: str = "", role: Role = Role.PLAIN) -> int:
    return define_stack(lines, _core.Runtime.ONNX, name, role)


@cache
def op_named(name: str) -> int:
    return _core.define_op(name, False)


def values_of(slots: Iterable[Slot | None]) -> list[Value]:
    return [value for slot in slots if slot for value in slot.values]


class Tracer:
    """Each node gets the stack of the call that ran the model, under its own name."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines

    def loaded(self, name: str, slot: Slot, load: object = None) -> None:
        place = Place(op_named("load"), stack_at(self._lines, name, Role.LOADING))
        self._observe(place, [], [slot])
        for value in slot.values:
            value.mark_as_weight()

    def ran(
        self,
        step: Step,
        at: Iteration,
        inputs: Inputs,
        outputs: list[Slot],
        run: Callable[[Inputs], list[Slot]],
    ) -> None:
        name = _core.neutral_name(_core.Runtime.ONNX, step.op_type)
        if name == "load":  # a Constant that lists its numbers
            outputs[0].is_stored = True
            return self.loaded(step.name, outputs[0])
        given = [slot for slot in (inputs[:1] if name == "cast" else inputs) if slot]
        operands = [value for slot in given for value in _operands_for(slot, name)]
        if (fill := step.non_finite_fill()) is not None:
            operands = [Value(fill)]
        can_rerun = name not in ("cast", "full") and all(isinstance(slot.data, np.ndarray) for slot in given)
        place = Place(op_named(name), stack_at(self._lines, step.name), iteration=at)
        self._observe(place, operands, outputs, _wide_rerun(inputs, run) if can_rerun else None)
        if _has_swallowed_nan(step, inputs, outputs):
            values.judge(Sink.DECISION, place.stack, name, given[0].values)
        if step.is_opaque() and size_of(values_of(inputs))[0] > SAFE_TO_SQUARE:
            what = f"the inside of the {step.op_type} node {step.name}, where squares could overflow unseen"
            recorder.unwatched(f"{what}; keep its inputs below {SAFE_TO_SQUARE:.0e}", True)
        if outputs and (exact := result_if_overflowed(step, inputs, outputs[0], run)) is not None:
            self._absorbed(place, name, operands, outputs[0], exact)

    def _absorbed(self, place: Place, op: str, operands: list[Value], result: Slot, exact: Any) -> None:
        """The node's infinity is in none of its outputs, so a tensor of our own stands for it."""
        lost = Slot(np.where(exact.mask, 0, np.inf).astype(result.data.dtype), result.type)
        shapes: list[Sequence[int]] = [()] * len(operands)
        self._observe(place, operands, [lost], rerun_by(shapes, lambda _: [exact.filled(0)]))
        values.judge(Sink.WRONG_ZERO, place.stack, op, lost.values)

    def loop_tested(self, step: Step, condition: Slot) -> None:
        values.loop_tested(stack_at(self._lines, step.name), condition.values[0])

    def moved(self, step: Step, at: Iteration, op: str, inputs: list[Slot], output: Slot, move: Move) -> None:
        self._observe(
            Place(op_named(op), stack_at(self._lines, step.name), iteration=at), values_of(inputs), [output]
        )

    def _observe(
        self, place: Place, inputs: list[Value], outputs: list[Slot], rerun: Rerun | None = None
    ) -> None:
        results = values_of(outputs)
        for value in results:
            value.home = 0  # the program never sees this memory
        values.observe(place, inputs, results, rerun)


def _has_swallowed_nan(step: Step, inputs: Inputs, outputs: list[Slot]) -> bool:
    """These kernels give a finite result for NaN, where the op that they stand for does not."""
    if step.op_type not in _SWALLOW_NAN or not (inputs[0] and inputs[0].has_nan()):
        return False
    lengths = inputs[4] if len(inputs) > 4 else None
    if lengths:  # a recurrent layer does not read the padding
        steps_first = inputs[0].data.swapaxes(0, 1) if step.integers("layout") == [1] else inputs[0].data
        if not np.isnan(steps_first[np.arange(len(steps_first))[:, None] < lengths.data]).any():
            return False
    return not any(slot.has_nan() for slot in outputs)


def _operands_for(slot: Slot, op: str) -> list[Value]:
    """A stored scalar is what a literal is in a program's text. A NaN is one only where it is merely put."""
    data = slot.data
    is_scalar = slot.is_stored and isinstance(data, np.ndarray) and data.size == 1 and data.dtype.kind == "f"
    if is_scalar and (op in ("where", "broadcast_to", "pad") or (data.ndim == 0 and not slot.has_nan())):
        return [Value(float(data.item()))]
    return slot.values


def _wide_rerun(inputs: Inputs, run: Callable[[Inputs], list[Slot]]) -> Rerun:
    def is_float(slot: Slot | None) -> bool:
        return slot is not None and slot.data.dtype.kind == "f"

    def run_as(type: str, stand_ins: list[Any]) -> list[Any]:
        given = iter(stand_ins)
        wide = []
        for slot in inputs:
            stand_in = next(given) if slot else None
            if slot and is_float(slot):
                slot = Slot((slot.data if stand_in is None else stand_in).astype(_WIDER_TYPES[type]), type)
            wide.append(slot)
        return [slot.data for slot in run(wide)]

    def run_wide(stand_ins: list[Any]) -> list[Any]:
        try:
            return run_as("tensor(double)", stand_ins)
        except NotImplementedError:
            if not any(slot and slot.type == "tensor(float16)" for slot in inputs):
                raise
            return run_as("tensor(float)", stand_ins)

    return rerun_by([slot.data.shape for slot in inputs if slot], run_wide)
