"""Computes the expressions of constants that the optimiser has folded, where harm could hide in them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from whynan._core import recorder
from whynan._core import tensorflow as native
from whynan._tensorflow import private
from whynan._tensorflow.compiled import paused
from whynan._tensorflow.interpreter import array_of, is_repeatable, run_alone
from whynan._tensorflow.nodes import CALLS, callee, callees
from whynan._tensorflow.risk import planner_of

_FOLDED = (
    "what a non-finite value did in an expression of constants, which TensorFlow folded away; "
    'run it with tf.config.run_functions_eagerly(True), or turn off the optimiser\'s "constant_folding"'
)


def check_folded(ops: Sequence[Any], running: set[Any]) -> None:
    """`ops` are those that the program wrote, and `running` those that are still nodes, at any depth."""
    with private.eager_mode(), paused():
        _visit(ops, {}, running)


def _visit(ops: Sequence[Any], known: dict[Any, _Folded], running: set[Any]) -> None:
    """Adds the constants among the ops' results to `known`, by their `ref`."""
    gone = []
    for number, op in enumerate(ops):
        operands = [known.get(tensor.ref()) for tensor in op.inputs]
        if functions := callees(op):
            for function in functions:
                _enter(op, function.graph, operands, known, running)
        elif _is_foldable(op, operands):
            known.update({output.ref(): _Folded(output, operands) for output in op.outputs})
            if op not in running and any(tensor.dtype.is_floating for tensor in op.inputs):
                gone.append(number)
    if not gone:
        return
    planner = planner_of(ops)
    probes = [(known.get(probe.ref()), ops[number]) for number in gone for probe in planner.probes_of(number)]
    if any(operand and _may_harm(operand, reader) for operand, reader in probes):
        recorder.unwatched(_FOLDED, True)


def _enter(
    op: Any, graph: Any, operands: list[_Folded | None], known: dict[Any, _Folded], running: set[Any]
) -> None:
    if op.type.endswith("While"):  # its variables change, but for those that the body hands on
        body = callee(op, "body").graph
        operands = [
            operand if _origin_of(result) is argument else None
            for operand, argument, result in zip(operands, body.inputs, body.outputs, strict=False)
        ]
    elif op.type.endswith(("If", "Case")):
        operands = operands[1:]
    elif op.type not in CALLS:
        return  # such as a pipeline's function, which is optimised by itself
    inner = {given.ref(): operand for given, operand in zip(graph.inputs, operands, strict=False) if operand}
    _visit(graph.get_operations(), inner, running)
    if op.type in CALLS:
        results = zip(op.outputs, graph.outputs, strict=False)
        known.update({out.ref(): inner[result.ref()] for out, result in results if result.ref() in inner})


class _Folded:
    """A constant, which is computed only if it is asked for."""

    def __init__(self, tensor: Any, operands: Sequence[Any]) -> None:
        self._tensor, self._operands = tensor, operands
        self._value: Any = None

    def value(self) -> Any:
        waiting = [self]
        while waiting:
            last = waiting[-1]
            if missing := [operand for operand in last._operands if operand._value is None]:
                waiting += missing
            elif waiting.pop()._value is None:
                inputs = [operand._value for operand in last._operands]
                last._value = run_alone(last._tensor.op, inputs)[last._tensor.value_index]
        return self._value


def _is_foldable(op: Any, operands: Sequence[Any]) -> bool:
    return op.type == "Const" or (
        bool(operands) and all(operands) and not op.op_def.is_stateful and is_repeatable(op)
    )


def _origin_of(tensor: Any) -> Any:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _may_harm(operand: _Folded, reader: Any) -> bool:
    try:
        value = native.value_of(operand.value())
    except tf.errors.OpError:
        return False  # nor could the optimiser compute it
    if value is None or value.is_finite():
        return False
    # An infinity compares as it should.
    return not any(output.dtype.is_bool for output in reader.outputs) or bool(np.isnan(array_of(value)).any())
