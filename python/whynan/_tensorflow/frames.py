"""What the Python frames around a TensorFlow op say: its lines, who runs it, and which variable it writes."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import tensorflow as tf

from whynan._core import LibraryRole, Role, Runtime, Sink, training
from whynan._core import tensorflow as native
from whynan._optimizers import optimizer_id
from whynan._stacks import Line, define_stack, has_role, line_has_role, outside_frames
from whynan._tensorflow import private

# The native callback knows a frame by the address of its code, which must not be used again.
_code: dict[int, CodeType] = {}


def lines_of(frames: Sequence[FrameType]) -> list[Line]:
    generated = private.source_map()
    places = [(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in frames]
    mapped = (generated.get(place[:2], place) for place in places)
    return [Line(file, number, function or "<lambda>") for file, number, function in mapped]


def runs_through(role: LibraryRole, lines: Sequence[Line]) -> bool:
    return any(has_role(role, line.file, line.function) for line in lines)


def role_of(lines: Sequence[Line]) -> Role:
    if runs_through(LibraryRole.OPTIMIZER, lines):
        return Role.OPTIMIZER
    return Role.LOADING if runs_through(LibraryRole.LOADER, lines) else Role.PLAIN


def _is_shown(line: Line) -> bool:
    if line.file.startswith(private.FOLDER) or os.path.basename(line.file).startswith(
        "__autograph_generated"
    ):
        return False
    return not line_has_role(LibraryRole.OP_WRAPPER, line)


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
    return not next((file for file in files if file not in private.VALUE_FILES), "").startswith(
        private.FOLDER
    )


def variable_being_written(frames: Sequence[FrameType] | None = None) -> native.Variable:
    frames = frames or outside_frames()
    return write_of(next(_variables_in(frames), None), lines_of(frames), frames)


def write_of(variable: Any, lines: Sequence[Line], frames: Sequence[FrameType] = ()) -> native.Variable:
    """`variable` is None if it is not known."""
    name = getattr(variable, "_handle_name", None) or getattr(variable, "name", "")
    name = name.removesuffix(":0")
    if runs_through(LibraryRole.INITIALIZER, lines[:8]):
        return native.Variable(None, name, native.Use.OTHER)
    in_optimizer = role_of(lines) == Role.OPTIMIZER
    sink: Sink | None = Sink.OPTIMIZER_STATE if in_optimizer else Sink.BUFFER
    use = native.Use.OTHER
    if variable is None or variable.trainable:
        sink, use = Sink.WEIGHT, native.Use.PARAMETER
    elif runs_through(LibraryRole.METRIC, lines):
        sink = None  # it is judged when the program reads it
    if in_optimizer and variable is not None:
        if _is_step_counter(name, lines):
            training.optimizer_made()
            rounds = _accumulated_rounds(frames)
            return native.Variable(sink, name, native.Use.STEP_COUNTER, optimizer_id(variable), rounds)
        if variable.dtype.is_floating and runs_through(LibraryRole.SCALER_SKIP, lines):
            use = native.Use.LOWERED_SCALE
    return native.Variable(sink, name, use)


def _is_step_counter(name: str, lines: Sequence[Line]) -> bool:
    return any(has_role(LibraryRole.STEP_COUNTER, line.file, name.rpartition("/")[2]) for line in lines)


def _accumulated_rounds(frames: Sequence[FrameType]) -> int:
    """A Keras optimizer counts each gradient that it gathers."""
    optimizers = (
        frame.f_locals.get("self")
        for frame in frames
        if has_role(LibraryRole.OPTIMIZER, frame.f_code.co_filename, frame.f_code.co_name)
    )
    return int(getattr(next(optimizers, None), "gradient_accumulation_steps", None) or 1)


def _variables_in(frames: Sequence[FrameType]) -> Iterator[Any]:
    for frame in frames[:10]:
        if frame.f_code.co_filename.startswith(private.FOLDER):
            names = frame.f_locals
            yield from (names[key] for key in ("self", "var") if isinstance(names.get(key), tf.Variable))
