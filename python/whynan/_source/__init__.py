"""Facts about the statements on a stack, from their syntax tree. Comments and names do not count."""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence
from typing import NamedTuple

from whynan._source import literals
from whynan._source.flow import Flow
from whynan._source.tree import Position, tree_of

__all__ = ["Position", "SourceFacts", "facts_of"]


class SourceFacts(NamedTuple):
    """See SourceFacts in trace/records.h."""

    writes_infinity: bool = False
    writes_nan: bool = False
    is_dropped: bool = False
    is_tested: bool = False
    is_used: bool = False
    is_loop_test: bool = False
    is_retried: bool = False


# How many callers a returned value is followed through.
_MAX_CALLERS = 4


def facts_of(innermost: Position, own: Sequence[Position]) -> SourceFacts:
    """`own` are the program's frames, innermost first."""
    return SourceFacts(*literals.written_at(innermost), *_fate(tuple(own[: 1 + _MAX_CALLERS])))


@functools.lru_cache(1 << 14)
def _fate(own: tuple[Position, ...]) -> tuple[bool, ...]:
    tree = tree_of(own[0].file) if own else None
    statement = tree.statement_at(own[0].line) if tree else None
    if tree is None or statement is None:
        return ()
    flow = Flow(own[1:])
    try:
        flow.from_statement(tree, statement)
    except RecursionError:
        flow.is_used = True
    return flow.is_dropped, flow.is_tested, flow.is_used, _ends_at_nan(statement), flow.is_retried


def _ends_at_nan(statement: ast.stmt) -> bool:
    """A comparison with NaN is false, which ends `while a > b`, and keeps `while not a <= b` going."""
    return isinstance(statement, ast.While) and not any(
        isinstance(node, ast.Not | ast.Invert | ast.NotEq) for node in ast.walk(statement.test)
    )
