"""A function that can take no probes, as under XLA: its results are checked, and a bad call is replayed."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from whynan._core import Place, Replays, Risk, Sink, Value, define_op, recorder, values
from whynan._core import tensorflow as native
from whynan._stacks import Line
from whynan._tensorflow import private
from whynan._tensorflow.interpreter import Interpreter, is_repeatable
from whynan._tensorflow.nodes import callee
from whynan._tensorflow.risk import risk_of
from whynan._tensorflow.tracing import Tracing

_CALL = define_op("call", False)
_INNER_VALUES = "values that stay inside a TensorFlow function with no probes, as under XLA"
_LOST_NAN = (
    "what a NaN did in a TensorFlow function that has no probes and cannot be replayed; "
    "run it with tf.config.run_functions_eagerly(True)"
)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    native.count_pauses(1)
    try:
        yield
    finally:
        native.count_pauses(-1)


def read_variable(handle: Any, dtype: int) -> Any:
    """It shares the variable's memory until that is next written."""
    return private.run_op("ReadVariableOp", [handle], ("dtype", dtype), 1)[0]


def values_of(tensors: Sequence[Any]) -> list[Value]:
    return [value for tensor in tensors if (value := native.value_of(tensor)) is not None]


class Compiled:
    def __init__(self, graph: Any, tracing: Tracing, caller: list[Line]) -> None:
        self._graph = weakref.ref(graph)  # which is the key that this is kept under
        self._tracing = tracing
        self._caller = caller
        self._sites: dict[tuple[int, str], native.OpSite] = {}
        is_resource = [given.dtype == tf.resource for given in graph.inputs]
        self.variable_types = [
            private.variable_type(given) if resource else 0
            for given, resource in zip(graph.inputs, is_resource, strict=True)
        ]
        ops = list(_all_ops(graph))
        has_only_variables = is_resource == [code != 0 for code in self.variable_types]
        self.can_replay = has_only_variables and all(map(is_repeatable, ops))
        self._op_count = len(ops)
        writes = [place.variable for op in ops if (place := tracing.birthplace(op)).variable is not None]
        self._training_writes = [write for write in writes if write.use == native.Use.STEP_COUNTER]
        self._training_writes += [write for write in writes if write.use == native.Use.PARAMETER][:1]
        self._takes_gradient = any(tracing.birthplace(op).is_backward for op in ops)
        self._scales_loss = any(write.use == native.Use.LOWERED_SCALE for write in writes)
        self._draws = any("Random" in op.type or op.type == "Multinomial" for op in ops)
        self._has_float16 = any(output.dtype == tf.float16 for op in ops for output in op.outputs)
        # A training step shows its harm in the loss or the weights, and a spot check would count it twice.
        uses = {write.use for write in writes}
        trains = native.Use.STEP_COUNTER in uses or (native.Use.PARAMETER in uses and self._takes_gradient)
        self._risk = Risk.NONE if trains else risk_of(ops)
        self._replays = Replays(len(ops), self._risk)
        read_only = private.read_only_inputs(graph) if any(is_resource) else ()
        self._written = [i for i, code in enumerate(self.variable_types) if code and i not in read_only]

    def read_variables(self, arguments: Sequence[Any]) -> dict[int, Any]:
        """Those that the function may write."""
        return {index: read_variable(arguments[index], self.variable_types[index]) for index in self._written}

    def after_eager_call(
        self, arguments: Sequence[Any], before: dict[int, Any], results: Sequence[Any]
    ) -> None:
        outputs = values_of([*results, *self.read_variables(arguments).values()])
        stack = native.stack_here()
        if not self._passes(stack, values_of([*before.values()]), outputs):
            self._explain(stack, list(arguments), before, len(results), outputs)
        elif self._risk != Risk.NONE and self.is_spot_check_due(values_of(arguments)):
            self._spot_check(list(arguments), before, len(results), outputs)

    def after_call_in_graph(self, stack: int, inputs: list[Value], outputs: list[Value]) -> None:
        """A variable is among the inputs as it was before, and follows the outputs as it is now."""
        passes = self._passes(stack, list(itertools.compress(inputs, self.variable_types)), outputs)
        given = [value for value, code in zip(inputs, self.variable_types, strict=True) if not code]
        if not passes or self.is_spot_check_due(given):
            self.replay_call(stack, inputs, outputs, passes)

    def replay_call(self, stack: int, inputs: list[Value], outputs: list[Value], passes: bool) -> None:
        with private.eager_mode():
            arguments = [_tensor_like(value) for value in inputs]
            before = {index: arguments[index] for index, code in enumerate(self.variable_types) if code}
            if passes:
                return self._spot_check(arguments, before, len(outputs) - len(before), outputs)
            self._explain(stack, arguments, before, len(outputs) - len(before), outputs)

    def is_spot_check_due(self, inputs: list[Value]) -> bool:
        if self.can_replay and self._replays.is_spot_check_due(inputs):
            return True
        if self._risk == Risk.COMMON:
            is_lost = not self.can_replay and values.holds_origins() and any(map(_has_nan, inputs))
            recorder.unwatched(_LOST_NAN if is_lost else _INNER_VALUES, is_lost)
        return False

    def _spot_check(
        self, arguments: list[Any], before: dict[int, Any], result_count: int, outputs: list[Value]
    ) -> None:
        with contextlib.suppress(tf.errors.OpError):
            # XLA may compute float16 in float32. Op by op, it could meet an overflow that the call has not.
            if self._has_float16:
                unseen = self._replay(Interpreter(None), list(arguments), before, result_count)
                if not all(map(_agree, outputs, unseen)):
                    return recorder.unwatched(_INNER_VALUES, False)
            replayed = self._replay(Interpreter(self._site_of), arguments, before, result_count)
            for output, twin in zip(outputs, replayed, strict=True):
                if twin.has_origins:  # indices that a NaN has picked
                    values.inherit(output, twin)

    def _passes(self, stack: int, variables_before: list[Value], outputs: list[Value]) -> bool:
        if self._scales_loss and any(map(_is_halved, reversed(variables_before), reversed(outputs))):
            return False  # the scaler has skipped the step, and only a replay can say why
        passes = values.passes(Place(_CALL, stack), outputs, self._op_count)
        if passes:
            self._count_step()
        return passes

    def _count_step(self) -> None:
        native.report_whole_call(self._training_writes, self._takes_gradient)

    def _explain(
        self,
        stack: int,
        arguments: list[Any],
        before: dict[int, Any],
        result_count: int,
        outputs: list[Value],
    ) -> None:
        call = Place(_CALL, stack)
        inputs = values_of([before.get(index, argument) for index, argument in enumerate(arguments)])
        if self.can_replay and not self._replays.is_due(call, inputs, outputs, ()):
            return self._count_step()
        interpreter = Interpreter(self._site_of)
        try:
            replayed = self._replay(interpreter, arguments, before, result_count) if self.can_replay else []
        except tf.errors.OpError as error:
            replayed = []
            # Where TensorFlow refuses an argument, such as a label out of range, XLA gives NaN.
            if isinstance(error, tf.errors.InvalidArgumentError) and interpreter.last_site is not None:
                call = interpreter.last_site.place
        is_reproduced = all(
            a.is_finite() or not b.is_finite() for a, b in zip(outputs, replayed, strict=False)
        )
        if replayed and (is_reproduced or not self._draws):
            return self._replays.settle(call, inputs, outputs, (), replayed)
        recorder.unwatched("ops inside a TensorFlow function that could not be replayed", False)
        values.observe(call, inputs, outputs, None)
        values.judge(Sink.BUFFER, stack, "call", outputs[len(outputs) - len(before) :])

    def _replay(
        self, interpreter: Interpreter, arguments: list[Any], before: dict[int, Any], result_count: int
    ) -> list[Value]:
        with paused():
            for index, content in before.items():
                arguments[index] = _new_variable(content)
            results = interpreter.run(self._graph(), arguments)[:result_count]
            after = [read_variable(arguments[index], self.variable_types[index]) for index in before]
        self._replays.count_ops(interpreter.ops_run)
        replayed = values_of(results + after)
        for value in replayed:
            values.identify(value)
        return replayed

    def _site_of(self, op: Any) -> native.OpSite:
        key = id(op.graph), op.name
        if key not in self._sites:
            place = self._tracing.birthplace(op)
            place.lines = place.lines or self._caller
            self._sites[key] = place.site(op.name, op.type, op.type)
        return self._sites[key]


def _all_ops(graph: Any) -> Iterator[Any]:
    for op in graph.get_operations():
        yield op
        for attribute in op.op_def.attr:
            if attribute.type == "func":
                yield from _all_ops(callee(op, attribute.name).graph)
            elif attribute.type == "list(func)":
                for index in range(len(op.get_attr(attribute.name))):
                    yield from _all_ops(callee(op, attribute.name, index).graph)


def _array_of(value: Value) -> Any:
    return np.frombuffer(value.content(), tf.as_dtype(value.dtype).as_numpy_dtype).reshape(value.shape)


def _has_nan(value: Value) -> bool:
    return not value.is_finite() and bool(np.isnan(_array_of(value)).any())


def _agree(output: Value, twin: Value) -> bool:
    return output.shape == twin.shape and np.allclose(_array_of(output), _array_of(twin), 0.1, 0.01)


def _is_halved(before: Value, after: Value) -> bool:
    if before.shape or after.shape or not before.dtype == after.dtype == "float32":
        return False
    old, new = np.frombuffer(before.content() + after.content(), np.float32)
    return bool(old > 0 and new == old / 2)


def _new_variable(content: Any) -> Any:
    attributes = "dtype", content.dtype, "shape", content.shape, "shared_name", private.unshared_name()
    (handle,) = private.run_op("VarHandleOp", [], attributes, 1)
    private.run_op("AssignVariableOp", [handle, content], ("dtype", content.dtype), 0)
    return handle


def _tensor_like(value: Value) -> Any:
    with paused():
        tensor = tf.constant(_array_of(value))
    values.identify(value)
    values.inherit(values_of([tensor])[0], value)
    return tensor
