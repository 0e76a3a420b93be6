"""Finds the op that the program made for each node of an optimised graph."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from whynan._tensorflow import private

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# An inlined function's nodes are named CALL/PART/_7/NODE, or CALL/NODE for a plain call.
_PART = re.compile(r"(body|cond|then|else|branch(\d+))/_\d+/")
_ATTRIBUTES = {"body": "body", "cond": "cond", "then": "then_branch", "else": "else_branch"}
_REWRITER = re.compile(r"(?:ArithmeticOptimizer|ConstantFolding)/")
_SUFFIX = re.compile(r"[/_-][^/_-]*$")


def callee(op: Any, attribute: str, index: int | None = None) -> Any:
    named = op.get_attr(attribute)
    return private.function_in(op.graph, (named if index is None else named[index]).name)


class Nodes:
    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._ops: dict[Any, dict[str, Any]] = {}

    def op_named(self, name: str) -> Any:
        return next((op for guess in _former_names(name) if (op := self._find(self._graph, guess))), None)

    def _find(self, graph: Any, name: str) -> Any:
        if graph not in self._ops:
            self._ops[graph] = {op.name: op for op in graph.get_operations()}
        ops = self._ops[graph]
        if name in ops:
            return ops[name]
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
            if op := self._find(function.graph, rest):
                return op
        return None


def _former_names(name: str) -> Iterator[str]:
    """A rewritten node is named as SCOPE/ArithmeticOptimizer/STAGE_NAME is, or has gained a suffix."""
    yield name
    if rewriter := _REWRITER.search(name):
        scope, rest = name[: rewriter.start()], _REWRITER.sub("", name[rewriter.end() :])
        name = scope + rest
        yield name
        yield from (scope + rest[gap.end() :] for gap in re.finditer("_", rest))
    for _ in range(2):
        yield (name := _SUFFIX.sub("", name))
