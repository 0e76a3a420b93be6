"""Describes a compiled function to the planner, which says where and how readily it hides harm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from whynan._core import Risk, dtype_named
from whynan._core import tensorflow as native
from whynan._planner import Facts, Planner


def risk_of(ops: Sequence[Any]) -> Risk:
    """`ops` are those of a function and of all that it calls."""
    return planner_of(ops).risk()


def can_hide_harm(ops: Sequence[Any]) -> bool:
    return risk_of(ops) is not Risk.NONE


def planner_of(ops: Sequence[Any]) -> Planner:
    """Each op's number is its place in `ops`."""
    planner = Planner(_describe)
    for op in ops:
        planner.add_op(native.neutral_name(op.type), op.inputs, op.outputs)
    planner.add_results(tensor for op in ops for tensor in op.outputs if not tensor.consumers())
    planner.add_results(
        tensor for graph in {op.graph for op in ops} for tensor in getattr(graph, "outputs", ())
    )
    planner.add_results(tensor for op in ops if native.is_write(op.type) for tensor in op.inputs)
    return planner


def _describe(tensor: Any) -> Facts:
    is_scalar = tensor.shape.rank == 0
    is_number = is_scalar and tensor.op.type == "Const" and tensor.dtype.is_floating
    constant = float(tf.make_ndarray(tensor.op.get_attr("value"))) if is_number else None
    return Facts(dtype_named(tensor.dtype.base_dtype.name), is_scalar, constant, _is_checked(tensor.op))


def _is_checked(op: Any) -> bool:
    """An overflow stays in a variable that is only added to, such as Adam's, and is judged there."""
    return op.type == "ReadVariableOp" and all(
        user.type in ("ReadVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
        for user in op.inputs[0].consumers()
    )
