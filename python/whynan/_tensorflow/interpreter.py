"""Runs a graph function eagerly, op by op, and tells the recorder of each."""

from __future__ import annotations

import graphlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from whynan._core import MAX_REPLAYED_ITERATIONS, Value, values
from whynan._core import tensorflow as native
from whynan._tensorflow import private
from whynan._tensorflow.nodes import CALLS, callee, is_v1_control_flow

# An op, its attributes unless it is control flow, and its site.
_Step = tuple[Any, tuple[Any, ...] | None, native.OpSite | None]

# XLA leaves these out too.
_EFFECTS = {"Assert", "Print", "PrintV2", "NoOp"}
_PASSES = {"CheckNumerics", "CheckNumericsV2"}
# Eager ops with the same seeds share one state, so a replay must not use the program's.
_OWN_SEED = 0x7768796E
# Stateful ops that touch only what a replay has its own of: variables and random numbers.
_OWN_STATE = re.compile(
    r"Variable\w*Op$|^VariableShape$|^VarIsInit|^Resource(Apply|Sparse|Gather|Scatter|Strided)"
    r"|^Random(?!Dataset|ShuffleQueue)|^Rng|^Stateful|TruncatedNormal|^Multinomial"
)


def is_repeatable(op: Any) -> bool:
    """A replay must not write a file, move an iterator or a queue, or call the program's Python."""
    if "PyFunc" in op.type or is_v1_control_flow(op):  # which it cannot run
        return False
    is_known = op.type in _EFFECTS or _is_control_flow(op) or _OWN_STATE.search(op.type)
    return bool(is_known) or not op.op_def.is_stateful


def array_of(value: Value) -> Any:
    return np.frombuffer(value.content(), tf.as_dtype(value.dtype).as_numpy_dtype).reshape(value.shape)


def run_alone(op: Any, inputs: list[Any]) -> list[Any]:
    if op.type == "Const":
        return [tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)]
    return private.run_op(op.type, inputs, _attributes(op), len(op.outputs))


class Interpreter:
    def __init__(self, site_of: Callable[[Any], native.OpSite]) -> None:
        self.ops_run = 0
        self.has_met_more_than_masks = False
        self.last_site: native.OpSite | None = None
        self._site_of = site_of
        self._plans: dict[Any, list[_Step]] = {}

    def run(self, graph: Any, arguments: Sequence[Any], iteration: tuple[int, ...] = ()) -> list[Any]:
        results = {given.op: [argument] for given, argument in zip(graph.inputs, arguments, strict=True)}
        for op, attributes, site in self._plan(graph):
            inputs = [results[tensor.op][tensor.value_index] for tensor in op.inputs]
            self.ops_run += 1
            if attributes is None or site is None:
                results[op] = self._run_control_flow(op, inputs, iteration)
            else:
                results[op] = self._run_op(op, attributes, site, inputs, iteration)
            self._after(graph, op, results)
        return [results[tensor.op][tensor.value_index] for tensor in graph.outputs]

    def _run_op(
        self,
        op: Any,
        attributes: tuple[Any, ...],
        site: native.OpSite,
        inputs: list[Any],
        iteration: tuple[int, ...],
    ) -> list[Any]:
        if op.type == "Const":
            outputs = run_alone(op, inputs)
        else:
            self.last_site = site
            outputs = private.run_op(op.type, inputs, attributes, len(op.outputs))
        native.follow(site, inputs, outputs, iteration)
        self.has_met_more_than_masks = self.has_met_more_than_masks or any(map(_is_more_than_a_mask, outputs))
        return outputs

    def _after(self, graph: Any, op: Any, results: dict[Any, list[Any]]) -> None:
        """A subclass may look at the op's results, and drop those that are no longer needed."""

    def _note_end_of_loop(self, op: Any, test: Any) -> None:
        if (value := native.value_of(test)) is not None:
            values.loop_tested(self._site_of(op).place.stack, value)

    def _run_control_flow(self, op: Any, inputs: list[Any], iteration: tuple[int, ...]) -> list[Any]:
        if op.type in _PASSES:
            return inputs
        if op.type in CALLS:
            return self.run(callee(op, "f").graph, inputs, iteration)
        if op.type.endswith("If"):
            return self.run(
                callee(op, "then_branch" if inputs[0] else "else_branch").graph, inputs[1:], iteration
            )
        if op.type.endswith("Case"):
            last = len(op.get_attr("branches")) - 1
            index = int(inputs[0]) if 0 <= int(inputs[0]) < last else last
            return self.run(callee(op, "branches", index).graph, inputs[1:], iteration)
        condition, body = callee(op, "cond").graph, callee(op, "body").graph
        for turn in range(MAX_REPLAYED_ITERATIONS):
            goes_on = self.run(condition, inputs, (*iteration, turn))[0]
            if not goes_on:
                self._note_end_of_loop(op, goes_on)
                return inputs
            inputs = self.run(body, inputs, (*iteration, turn))
        raise tf.errors.AbortedError(None, op, "the loop does not end")

    def _plan(self, graph: Any) -> list[_Step]:
        if graph not in self._plans:
            given = {tensor.op for tensor in graph.inputs}
            self._plans[graph] = [
                (op, None, None) if _is_control_flow(op) else (op, _attributes(op), self._site_of(op))
                for op in _in_order(graph)
                if op not in given and op.type not in _EFFECTS
            ]
        return self._plans[graph]


def _is_more_than_a_mask(tensor: Any) -> bool:
    """Whether it holds a NaN or +inf."""
    value = native.value_of(tensor) if tensor.dtype.is_floating else None
    if value is None or value.is_finite():
        return False
    with np.errstate(invalid="ignore"):
        return not (array_of(value) < np.inf).all()


def _is_control_flow(op: Any) -> bool:
    return (
        op.type in CALLS or op.type in _PASSES or op.type.removeprefix("Stateless") in ("If", "Case", "While")
    )


def _in_order(graph: Any) -> list[Any]:
    """As they were made, but a gradient gives a loop inputs that were made after it."""
    ops = graph.get_operations()
    position = {op: float(index) for index, op in enumerate(ops)}
    needs = {op: [tensor.op for tensor in op.inputs] + op.control_inputs for op in ops}
    needs = {op: [other for other in others if other in position] for op, others in needs.items()}
    for op in graphlib.TopologicalSorter(needs).static_order():
        position[op] = max([position[op], *(position[other] + 1e-6 for other in needs[op])])
    return sorted(ops, key=position.__getitem__)


def _attributes(op: Any) -> tuple[Any, ...]:
    pairs = []
    for attribute in op.op_def.attr:
        if attribute.name not in op.node_def.attr:
            continue
        value = op.get_attr(attribute.name)
        if attribute.name == "seed":
            value = _OWN_SEED
        elif attribute.type == "shape":
            value = tf.TensorShape(value)
        elif attribute.type == "list(shape)":
            value = [tf.TensorShape(shape) for shape in value]
        pairs += [attribute.name, value]
    return tuple(pairs)
