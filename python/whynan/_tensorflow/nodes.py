"""Finds the op that the program made for each node of an optimised graph."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from whynan._tensorflow import private

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# An inlined function's nodes are named CALL/PART/_7/NODE, or CALL/NODE for a plain call.
_PART = re.compile(r"(body|cond|then|else|branch(\d+))/_\d+/")
_ATTRIBUTES = {"body": "body", "cond": "cond", "then": "then_branch", "else": "else_branch"}
_REWRITER = re.compile(r"(?:ArithmeticOptimizer|ConstantFolding)/")
# The plug-in takes a fused chain apart, and names each op by how far it comes before the last.
_LINK = re.compile(r"/before_(\d+)$")
_SUFFIX = re.compile(r"[/_-][^/_-]*$")
# An op, with the calls, loops and conds that it is inside, outermost first.
_Located = tuple[Any, tuple[Any, ...]]


def callee(op: Any, attribute: str, index: int | None = None) -> Any:
    named = op.get_attr(attribute)
    return private.function_in(op.graph, (named if index is None else named[index]).name)


def callees(op: Any) -> list[Any]:
    """In the order of the op's attributes."""
    return [
        callee(op, attribute.name, index)
        for attribute in op.op_def.attr
        if attribute.type in ("func", "list(func)")
        for index in ([None] if attribute.type == "func" else range(len(op.get_attr(attribute.name))))
    ]


def all_ops(graph: Any) -> Iterator[Any]:
    for op in graph.get_operations():
        yield op
        for function in callees(op):
            yield from all_ops(function.graph)


def is_v1_control_flow(op: Any) -> bool:
    return bool(op.type.endswith(("Switch", "Enter")))


def can_be_held(tensor: Any) -> bool:
    """Whether it is numbers or a variable, which a probe op can read."""
    if tensor.dtype == tf.resource:
        return private.variable_type(tensor) != 0
    return tensor.dtype not in (tf.variant, tf.string)


class Nodes:
    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._ops: dict[Any, dict[str, Any]] = {}

    def op_named(self, name: str) -> Any:
        if (link := _LINK.search(name)) and (op := self.op_named(name[: link.start()])):
            for _ in range(int(link[1])):
                op = _op_before(op) or op
            return op
        return self.locate(name)[0]

    def locate(self, name: str) -> _Located:
        guesses = (self._find(self._graph, guess, ()) for guess in _former_names(name))
        return next(filter(None, guesses), (None, ()))

    def _find(self, graph: Any, name: str, calls: tuple[Any, ...]) -> _Located | None:
        if graph not in self._ops:
            self._ops[graph] = {op.name: op for op in graph.get_operations()}
        ops = self._ops[graph]
        if name in ops:
            return ops[name], calls
        for slash in re.finditer("/", name):
            call, rest = ops.get(name[: slash.start()]), name[slash.end() :]
            if call is None:
                continue
            if call.type in CALLS:
                function = callee(call, "f")
            elif call.type.endswith(("While", "If", "Case")) and (part := _PART.match(rest)):
                rest = rest[part.end() :]
                function = (
                    callee(call, "branches", int(part[2])) if part[2] else callee(call, _ATTRIBUTES[part[1]])
                )
            else:
                continue
            if found := self._find(function.graph, rest, (*calls, call)):
                return found
        return None


def _op_before(op: Any) -> Any:
    source = next((tensor.op for tensor in op.inputs if tensor.op.inputs), None)
    return _op_before(source) if source is not None and source.type == "Identity" else source


def _former_names(name: str) -> Iterator[str]:
    """A rewritten node is named as SCOPE/ArithmeticOptimizer/STAGE_NAME is, or has gained a suffix."""
    yield name
    yield (name := name.removesuffix("/unary_ops_composition"))
    if rewriter := _REWRITER.search(name):
        scope, rest = name[: rewriter.start()], _REWRITER.sub("", name[rewriter.end() :])
        name = scope + rest
        yield name
        yield from (scope + rest[gap.end() :] for gap in re.finditer("_", rest))
    for _ in range(2):
        yield (name := _SUFFIX.sub("", name))
