"""Notes where each op of a graph was made, while the program is traced."""

from __future__ import annotations

import contextlib
import itertools
import re
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from whynan._core import LibraryRole, Role, Sink, recorder
from whynan._core import tensorflow as native
from whynan._stacks import Line, is_library, outside_frames
from whynan._tensorflow import private
from whynan._tensorflow.frames import (
    lines_of,
    role_of,
    runs_through,
    stack_of,
    variable_being_written,
    write_of,
)
from whynan._tensorflow.risk import can_hide_harm

_UNPROBED_PIPELINE = (
    "a tf.data function in which harm could hide, beside another TensorFlow plug-in; "
    "run it with tf.data.experimental.enable_debug_mode()"
)
# A scalar loss is finite only if these operands are.
_TERMS = {
    **dict.fromkeys(("Add", "AddV2", "AddN", "Sub", "Mul", "IdentityN"), slice(None)),
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Neg", "Cast", "RealDiv", "DivNoNan"), slice(1)),
    **dict.fromkeys(("Sum", "Mean"), slice(1)),
}


@dataclass(slots=True)
class Birthplace:
    lines: list[Line]
    order: int = 0
    derivative_of: str = ""
    forward_node: str = ""
    is_backward: bool = False
    is_taped: bool = False
    is_loss: bool = False
    variable: native.Variable | None = None

    def site(self, node: str, written_type: str, run_type: str) -> native.OpSite:
        stack = stack_of(self.lines, self.forward_node or node)
        site = native.make_site(
            run_type, written_type, stack, self.derivative_of, self.is_backward, self.is_taped
        )
        site.order = self.order
        site.is_loss = self.is_loss
        site.checks_gradient = run_type == "IsFinite" and role_of(self.lines) == Role.OPTIMIZER
        if self.variable is not None:
            site.variable = self.variable
        return site


class _Forward(NamedTuple):
    lines: list[Line]
    op_type: str
    node: str


class _Derivative(threading.local):
    forward: _Forward | None = None
    caller: FrameType | None = None


def _note_if_unprobed(pipeline_ops: list[Any]) -> None:
    if private.has_other_plugins() and can_hide_harm(pipeline_ops):
        recorder.unwatched(_UNPROBED_PIPELINE, True)


class Tracing:
    def __init__(self) -> None:
        older = private.existing_pipelines()
        _note_if_unprobed([op for graph in older for op in graph.get_operations()])
        self.pipelines = [weakref.ref(graph) for graph in older]
        self._pipeline_names: dict[str, int] = {}
        self._places: weakref.WeakKeyDictionary[Any, dict[str, Birthplace]] = weakref.WeakKeyDictionary()
        self._taped: dict[int, _Forward] = {}
        self._derivative = _Derivative()
        self._order = itertools.count(1)

    def graphs(self) -> list[Any]:
        return list(self._places)

    def birthplace(self, op: Any) -> Birthplace:
        if place := self._places.get(op.graph, {}).get(op.name):
            return place
        # It was loaded, or traced before the watch began.
        lines = [
            Line(frame.filename, frame.lineno, frame.name or "") for frame in reversed(op.traceback or [])
        ]
        is_loaded = role_of(lines) == Role.LOADING or all(is_library(line.file) for line in lines)
        place = Birthplace([] if is_loaded else lines, is_backward=runs_through(LibraryRole.ENGINE, lines))
        if native.is_write(op.type):
            variable = private.variable_behind(op.inputs[0])
            place.variable = write_of(variable, lines)
            if variable is None and place.variable.sink is not None:  # nothing says that it is a weight
                place.variable = native.Variable(Sink.BUFFER, "", native.Use.OTHER)
        return place

    def note_op(self, op: Any) -> None:
        frames = outside_frames()
        is_backward = native.count_backward_passes(0) > 0
        place = Birthplace(lines_of(frames), next(self._order), is_backward=is_backward)
        place.is_taped = private.is_taping() and not is_backward
        forward, caller = self._derivative.forward, self._derivative.caller
        if forward is not None and caller is not None:
            inside = itertools.takewhile(lambda frame: frame is not caller, frames)
            # A gradient that the program wrote has lines of its own.
            if all(is_library(f.f_code.co_filename) for f in inside):
                place.lines = forward.lines or place.lines
                place.derivative_of, place.forward_node = forward.op_type, forward.node
        if native.is_write(op.type):
            place.variable = variable_being_written(frames)
        if private.is_pipeline(op.graph):
            self._note_pipeline_op(op)
        self._places.setdefault(op.graph, {})[op.name] = place

    def _note_pipeline_op(self, op: Any) -> None:
        """Two maps that both take a log are told apart as Log and Log_1."""
        _note_if_unprobed([op])
        names = private.names_in_use(op.graph)
        if op.graph not in self._places:
            self.pipelines = [*(graph for graph in self.pipelines if graph()), weakref.ref(op.graph)]
            names.update(self._pipeline_names)
        name = re.sub(r"_\d+$", "", op.name.lower())
        if op.inputs and name in names and native.is_followed(op.type):
            self._pipeline_names[name] = names[name]

    def note_taped(self, attributes: Any, output: Any) -> None:
        """The tape hands an op's attributes to its gradient, so their identity names the op."""
        self._taped[id(attributes)] = self._forward(output.op)

    def note_loss(self, tensor: Any) -> None:
        """And its scalar terms, since the optimiser may rewrite or drop the op itself."""
        waiting, seen = [tensor], set()
        while waiting:
            op = waiting.pop().op
            if op.name in seen:
                continue
            seen.add(op.name)
            self.birthplace(op).is_loss = True
            waiting += [term for term in op.inputs[_TERMS.get(op.type, slice(0))] if term.shape.rank == 0]

    def taped_derivative(self, attributes: Any) -> contextlib.AbstractContextManager[None]:
        return self._differentiating(self._taped.get(id(attributes)), outside_frames()[0])

    def derivative(self, op: Any) -> contextlib.AbstractContextManager[None]:
        return self._differentiating(self._forward(op), outside_frames()[0])

    def _forward(self, op: Any) -> _Forward:
        place = self.birthplace(op)
        return _Forward(place.lines, place.derivative_of or op.type, place.forward_node or op.name)

    @contextlib.contextmanager
    def _differentiating(self, forward: _Forward | None, caller: FrameType) -> Iterator[None]:
        state = self._derivative
        outer = state.forward, state.caller
        state.forward, state.caller = forward, caller
        try:
            yield
        finally:
            state.forward, state.caller = outer
