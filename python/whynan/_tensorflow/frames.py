"""What the Python frames around a TensorFlow op say: its lines, who runs it, and which variable it writes."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import tensorflow as tf

from whynan._core import Role, Runtime, Sink, recorder
from whynan._core import tensorflow as native
from whynan._stacks import Line, define_stack, is_library, is_op_wrapper, outside_frames
from whynan._tensorflow import private

_OPTIMIZERS = f"{os.sep}optimizers{os.sep}"
_V1_OPTIMIZER = private.FOLDER + "python/training/optimizer.py"
_METRICS = f"{os.sep}metrics{os.sep}"
_LOADERS = {"load", "load_model", "load_weights", "load_partial", "restore"}
_STEP_COUNTERS = {"iteration", "iter", "global_step"}
_LOWERS_LOSS_SCALE = "_stateful_handle_non_finite_grads"

# The native callback knows a frame by the address of its code, which must not be used again.
_code: dict[int, CodeType] = {}


def lines_of(frames: Sequence[FrameType]) -> list[Line]:
    generated = private.source_map()
    places = [(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in frames]
    mapped = (generated.get(place[:2], place) for place in places)
    return [Line(file, number, function or "<lambda>") for file, number, function in mapped]


def role_of(lines: Sequence[Line]) -> Role:
    library = [line for line in lines if is_library(line.file)]
    if any(_OPTIMIZERS in line.file or line.file == _V1_OPTIMIZER for line in library):
        return Role.OPTIMIZER
    return Role.LOADING if any(line.function in _LOADERS for line in library) else Role.PLAIN


def _is_shown(line: Line) -> bool:
    if line.file.startswith(private.FOLDER) or os.path.basename(line.file).startswith(
        "__autograph_generated"
    ):
        return False
    return not is_op_wrapper(line)


def stack_of(lines: Sequence[Line], node: str = "") -> int:
    return define_stack([line for line in lines if _is_shown(line)], Runtime.TENSORFLOW, node, role_of(lines))


def stack_here() -> tuple[int, bool]:
    """Its id, and whether an optimizer is running."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        _code[id(frame.f_code)] = frame.f_code
        frame = frame.f_back
    lines = lines_of(outside_frames())
    return stack_of(lines), role_of(lines) == Role.OPTIMIZER


def is_asked_by_program() -> bool:
    """Whether a tensor's value is wanted by the program, and not by TensorFlow's own code."""
    files = (frame.f_code.co_filename for frame in outside_frames())
    return not next((file for file in files if file != private.TENSOR_FILE), "").startswith(private.FOLDER)


class Variables:
    def __init__(self) -> None:
        self._counter: weakref.ref[Any] | None = None

    def being_written(self, frames: Sequence[FrameType] | None = None) -> native.Variable:
        frames = frames or outside_frames()
        lines = lines_of(frames)
        role = role_of(lines)
        variable = next(_variables_in(frames), None)
        name = getattr(variable, "_handle_name", None) or getattr(variable, "name", "")
        name = name.removesuffix(":0")
        count = native.Count.NOTHING
        if any(line.function.startswith("_init_from") for line in lines[:8]):
            return native.Variable(None, name, count)
        if role == Role.OPTIMIZER and variable is not None:
            if name.rpartition("/")[2] in _STEP_COUNTERS and self._is_first_counter(variable, frames):
                count = native.Count.STEP
            elif variable.dtype.is_floating and any(line.function == _LOWERS_LOSS_SCALE for line in lines):
                count = native.Count.SKIPPED_STEP
        if variable is None or variable.trainable:
            sink = Sink.WEIGHT
        elif any(_METRICS in line.file and is_library(line.file) for line in lines):
            sink = None  # it is judged when the program reads it
        else:
            sink = Sink.OPTIMIZER_STATE if role == Role.OPTIMIZER else Sink.BUFFER
        return native.Variable(sink, name, count)

    def _is_first_counter(self, variable: Any, frames: Sequence[FrameType]) -> bool:
        counter = self._counter() if self._counter else None
        if counter is None:
            self._counter = weakref.ref(counter := variable)
            recorder.expect_optimizer()
            native.accumulates(_accumulated_rounds(frames))
        return counter is variable


def _accumulated_rounds(frames: Sequence[FrameType]) -> int:
    """A Keras optimizer counts each gradient that it gathers."""
    optimizers = (frame.f_locals.get("self") for frame in frames if _OPTIMIZERS in frame.f_code.co_filename)
    return int(getattr(next(optimizers, None), "gradient_accumulation_steps", None) or 1)


def _variables_in(frames: Sequence[FrameType]) -> Iterator[Any]:
    for frame in frames[:10]:
        if frame.f_code.co_filename.startswith(private.FOLDER):
            names = frame.f_locals
            yield from (names[key] for key in ("self", "var") if isinstance(names.get(key), tf.Variable))
