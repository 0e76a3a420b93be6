"""Describes a compiled function to the planner, which says where and how readily it hides harm."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence, Set
from functools import partial
from typing import Any

import tensorflow as tf

from whynan._core import Risk, dtype_named
from whynan._core import tensorflow as native
from whynan._planner import Facts, Planner
from whynan._tensorflow.nodes import callees

_ADDS = ("ReadVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


def risk_of(ops: Sequence[Any], overwritten: Set[Any] | None = None) -> Risk:
    """`ops` are those of a function and of all that it calls."""
    return planner_of(ops, overwritten).risk()


def can_hide_harm(ops: Sequence[Any], overwritten: Set[Any] | None = None) -> bool:
    return risk_of(ops, overwritten) is not Risk.NONE


def planner_of(ops: Sequence[Any], overwritten: Set[Any] | None = None) -> Planner:
    """Each op's number is its place in `ops`. An inner function needs its caller's `overwritten_in`."""
    planner = Planner(partial(_describe, overwritten_in(ops) if overwritten is None else overwritten))
    for op in ops:
        if (variance := variance_in(op)) is not None:
            planner.add_op("rsqrt", [variance], [])
        else:
            planner.add_op(native.neutral_name(op.type), op.inputs, op.outputs)
    planner.add_results(tensor for op in ops for tensor in op.outputs if not tensor.consumers())
    planner.add_results(
        tensor for graph in {op.graph for op in ops} for tensor in getattr(graph, "outputs", ())
    )
    planner.add_results(tensor for op in ops if native.is_write(op.type) for tensor in op.inputs)
    return planner


def variance_in(op: Any) -> Any:
    """The result by whose root a fused batch norm has divided its input, or None."""
    is_norm = native.neutral_name(op.type) == "fused_batch_norm"
    return op.outputs[2] if is_norm and op.get_attr("is_training") else None


def overwritten_in(ops: Sequence[Any]) -> set[Any]:
    """The handles, in every inner function, of the variables that are more than read and added to."""
    waiting, aliases = [], defaultdict(list)
    for op in ops:
        if op.type not in _ADDS and not callees(op):
            waiting += [given.ref() for given in op.inputs if given.dtype == tf.resource]
        for function in callees(op):
            for given, inner in zip(op.inputs[::-1], function.graph.inputs[::-1], strict=False):
                if given.dtype == tf.resource:
                    aliases[given.ref()].append(inner.ref())
                    aliases[inner.ref()].append(given.ref())
    for handle in waiting:
        waiting += aliases.pop(handle, ())
    return set(waiting)


def _describe(overwritten: Set[Any], tensor: Any) -> Facts:
    is_scalar = tensor.shape.rank == 0
    is_number = is_scalar and tensor.op.type == "Const" and tensor.dtype.is_floating
    constant = float(tf.make_ndarray(tensor.op.get_attr("value"))) if is_number else None
    # An overflow stays in a variable that is only added to, such as Adam's, and is judged there.
    is_checked = tensor.op.type == "ReadVariableOp" and tensor.op.inputs[0].ref() not in overwritten
    return Facts(dtype_named(tensor.dtype.base_dtype.name), is_scalar, constant, is_checked)
