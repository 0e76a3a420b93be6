"""A function that can take no probes, as under XLA: its results are checked, and a bad call is replayed."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from whynan._core import Place, Replays, Sink, Value, define_op, recorder, values
from whynan._core import tensorflow as native
from whynan._stacks import Line
from whynan._tensorflow import private
from whynan._tensorflow.interpreter import Interpreter
from whynan._tensorflow.nodes import callee
from whynan._tensorflow.tracing import Tracing

_CALL = define_op("call", False)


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
        self._replays = Replays()
        self._sites: dict[tuple[int, str], native.OpSite] = {}
        is_resource = [given.dtype == tf.resource for given in graph.inputs]
        self.variable_types = [
            private.variable_type(given) if resource else 0
            for given, resource in zip(graph.inputs, is_resource, strict=True)
        ]
        ops = list(_all_ops(graph))
        # A replay must not move an iterator or a random generator of the program's, or call its Python.
        self.can_replay = is_resource == [code != 0 for code in self.variable_types] and not any(
            op.type.startswith(("Collective", "EagerPyFunc", "PyFunc")) for op in ops
        )
        self._op_count = len(ops)
        writes = [place.variable for op in ops if (place := tracing.birthplace(op)).variable is not None]
        self._counts_step = any(write.count == native.Count.STEP for write in writes)
        self._updates = any(write.sink == Sink.WEIGHT for write in writes)
        read_only = private.read_only_inputs(graph)
        self._written = [i for i, code in enumerate(self.variable_types) if code and i not in read_only]

    def read_variables(self, arguments: Sequence[Any]) -> dict[int, Any]:
        """Those that the function may write."""
        return {index: read_variable(arguments[index], self.variable_types[index]) for index in self._written}

    def after_eager_call(
        self, arguments: Sequence[Any], before: dict[int, Any], results: Sequence[Any]
    ) -> None:
        outputs = values_of([*results, *self.read_variables(arguments).values()])
        if not self._passes(native.stack_here(), outputs):
            self._explain(native.stack_here(), list(arguments), before, len(results), outputs)

    def after_call_in_graph(self, stack: int, inputs: list[Value], outputs: list[Value]) -> None:
        """A variable is among the inputs as it was before, and follows the outputs as it is now."""
        if self._passes(stack, outputs):
            return
        with private.eager_mode():
            arguments = [_tensor_like(value) for value in inputs]
            before = {index: arguments[index] for index, code in enumerate(self.variable_types) if code}
            self._explain(stack, arguments, before, len(outputs) - len(before), outputs)

    def _passes(self, stack: int, outputs: list[Value]) -> bool:
        recorder.unwatched(
            "values that stay inside a TensorFlow function with no probes, as under XLA", False
        )
        passes = values.passes(Place(_CALL, stack), outputs, self._op_count)
        if passes:
            self._count_step()
        return passes

    def _count_step(self) -> None:
        if self._counts_step:
            recorder.optimizer_stepped()
        elif self._updates:
            recorder.weight_updated()
            recorder.update_over()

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
        replayed = self._replay(arguments, before, result_count) if self.can_replay else None
        if replayed is not None:
            return self._replays.settle(call, inputs, outputs, (), replayed)
        recorder.unwatched("ops inside a TensorFlow function that could not be replayed", False)
        values.observe(call, inputs, outputs, None)
        values.judge(Sink.BUFFER, stack, "call", outputs[len(outputs) - len(before) :])

    def _replay(self, arguments: list[Any], before: dict[int, Any], result_count: int) -> list[Value] | None:
        try:
            with paused():
                for index, content in before.items():
                    arguments[index] = _new_variable(content)
                results = Interpreter(self._site_of).run(self._graph(), arguments)[:result_count]
                after = [read_variable(arguments[index], self.variable_types[index]) for index in before]
        except tf.errors.OpError:  # it has an op that only XLA can run
            return None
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


def _new_variable(content: Any) -> Any:
    attributes = "dtype", content.dtype, "shape", content.shape, "shared_name", private.unshared_name()
    (handle,) = private.run_op("VarHandleOp", [], attributes, 1)
    private.run_op("AssignVariableOp", [handle, content], ("dtype", content.dtype), 0)
    return handle


def _tensor_like(value: Value) -> Any:
    dtype = tf.as_dtype(value.dtype)
    with paused():
        tensor = tf.constant(np.frombuffer(value.content(), dtype.as_numpy_dtype).reshape(value.shape))
    values.identify(value)
    values.inherit(values_of([tensor])[0], value)
    return tensor
