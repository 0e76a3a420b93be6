"""The hooks by which the shadow follows ops and calls, and judges losses, gradients and what is read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from whynan._core import Level, Place, RoundingSink, define_op
from whynan._core import tensorflow as native
from whynan._patches import as_whynan, is_interruption, never_throw
from whynan._stacks import outside_frames
from whynan._tensorflow import frames, private
from whynan._tensorflow.follower import Follower
from whynan._tensorflow.repeats import Repeater, marks_on
from whynan._tensorflow.tracing import Tracing

if TYPE_CHECKING:
    from whynan._session import Session

_READ = define_op("numpy", False)
_GRADIENT = define_op("gradient", False)
# The shadow counts its rest in eager ops. A call of a function takes at least as long as these.
_OPS_OF_CALL = 8
# A program may never read a result, and a sample has to end all the same.
_OPS_OF_PASS = 1024


class Rounding:
    def __init__(self, level: Level, tracing: Tracing) -> None:
        self._follower = Follower(level)
        self._shadow = self._follower.shadow
        self._tracing = tracing
        self._ops = 0

    def attach(self, session: Session) -> None:
        if session.level is Level.sentinel:
            return
        patches = session.patches
        patches.replace(*private.CALL_FUNCTION, self._following_calls)
        patches.replace(*private.TAPE_GRADIENT, self._judging_gradients)
        patches.replace(*private.COPY_TENSOR, self._following_copies)
        native.use_shadow(as_whynan(self._follow_op))
        patches.callback(self._follower.forget)
        patches.callback(native.use_shadow, None)

    def is_inexact(self, tensor: Any) -> bool:
        return self._follower.inexact(tensor) is not None

    def judge_read(self, tensor: Any) -> None:
        self._judge(RoundingSink.RESULT, _READ, tensor)

    def _judge(self, sink: RoundingSink, op: int, tensor: Any) -> None:
        with self._follower.turn() as is_my_turn:
            if is_my_turn and (traced := self._follower.inexact(tensor)):
                self._shadow.judge(sink, Place(op, native.stack_here()), traced)

    def _follow_op(self, op_type: str, inputs: Any, attributes: Any, outputs: Any, place: Place) -> None:
        with self._follower.turn() as is_my_turn:
            if not is_my_turn:
                return
            self._follower.follow(op_type, inputs, attributes, outputs or (), place)
            if op_type == "StringFormat":  # for tf.print
                for traced in filter(None, map(self._follower.inexact, inputs)):
                    self._shadow.judge(RoundingSink.RESULT, place, traced)
            self._ops += 1
            if self._ops % _OPS_OF_PASS == 0:
                self._shadow.note_pass()

    def _following_copies(self, original: Any) -> Any:
        """tf.identity makes one, with no op."""

        @never_throw
        def follow(tensor: Any, copy: Any) -> None:
            with self._follower.turn() as is_my_turn:
                if is_my_turn:
                    self._follower.remember(copy, self._follower.known(tensor))

        def copy_tensor(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            copy = original(tensor, *args, **kwargs)
            if self._follower.known(tensor):
                follow(tensor, copy)
            return copy

        return copy_tensor

    def _judging_gradients(self, original: Any) -> Any:
        @never_throw
        def judge(targets: Any, gradients: Any) -> None:
            losses, results = _tensors_in(targets), _tensors_in(gradients)
            for loss in filter(tf.is_symbolic_tensor, losses):
                marks_on(loss.graph).losses.setdefault(loss.op, set()).add(loss.value_index)
            for result in filter(tf.is_symbolic_tensor, results):
                marks_on(result.graph).gradients.setdefault(result.op, set()).add(result.value_index)
            if not tf.executing_eagerly() or native.shadow_rests(0):
                return
            for loss in losses:
                if loss.shape.num_elements() == 1:
                    self._judge(RoundingSink.LOSS, _GRADIENT, loss)
            with self._follower.turn() as is_my_turn:
                if is_my_turn and (known := [*filter(None, map(self._follower.inexact, results))]):
                    self._shadow.judge_gradients(known)

        def gradient(tape: Any, targets: Any, *args: Any, **kwargs: Any) -> Any:
            gradients = original(tape, targets, *args, **kwargs)
            is_wanted = not native.shadow_rests(0) or not tf.executing_eagerly()
            if is_wanted and native.count_backward_passes(0) == 0:
                judge(targets, gradients)
            return gradients

        return gradient

    def _following_calls(self, original: Any) -> Any:
        prepare, repeat = never_throw(self._prepare), never_throw(self._repeat)

        def call_flat(function: Any, *arguments: Any) -> Any:
            if native.shadow_rests(_OPS_OF_CALL) or not tf.executing_eagerly():
                return original(function, *arguments)
            inputs: list[list[Any]] = []
            prepare(function, arguments, inputs)
            results = original(function, *arguments)
            if inputs:
                repeat(function.graph, arguments, inputs.pop(), results or ())
            return results

        return call_flat

    def _prepare(self, function: Any, arguments: Sequence[Any], inputs: list[list[Any]]) -> None:
        graph = function.graph
        if graph is None or (notes := private.notes_on(graph)).get(self, True) is None:
            return
        with self._follower.turn() as is_my_turn, self._leaving_out_on_failure(graph):
            if is_my_turn:
                if self not in notes:
                    caller = frames.lines_of(outside_frames())
                    notes[self] = Repeater(function, self._follower, self._tracing, caller)
                inputs.append(notes[self].snapshot(arguments))

    def _repeat(
        self, graph: Any, arguments: Sequence[Any], inputs: list[Any], results: Sequence[Any]
    ) -> None:
        if native.shadow_rests(0):
            return
        with self._follower.turn() as is_my_turn:
            if is_my_turn and (repeater := private.notes_on(graph)[self]):
                with self._leaving_out_on_failure(graph):
                    repeater.repeat(arguments, inputs, results)
                self._shadow.note_pass()

    @contextlib.contextmanager
    def _leaving_out_on_failure(self, graph: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # an op that is run alone can fail in many ways
            if not isinstance(error, tf.errors.OpError) and is_interruption(error):
                raise
            private.notes_on(graph)[self] = None


def _tensors_in(nested: Any) -> list[Any]:
    flat = (item.values if isinstance(item, tf.IndexedSlices) else item for item in tf.nest.flatten(nested))
    return [item for item in flat if isinstance(item, tf.Tensor)]
