"""What a statement does with an address that a call in it gives."""

from __future__ import annotations

import ast
import functools
from typing import NamedTuple

from whynan._source.tree import Position, Tree, expressions_of, tree_of

# These give the address back in another form.
_CONVERSIONS = ("c_void_p", "c_uint64", "c_size_t", "cast", "int", "list", "tuple")
_PARTS = (ast.keyword, ast.Starred, ast.Tuple, ast.List, ast.ListComp, ast.GeneratorExp, ast.IfExp)


class AddressUse(NamedTuple):
    is_passed: bool = False  # to another call
    is_returned: bool = False
    lines: range = range(0)  # of the statement
    is_compared: bool = False  # and nothing else


@functools.lru_cache(1 << 12)
def address_use(position: Position, giver: str | None) -> AddressUse:
    """`giver` names the function or method that gives the address; None for any."""
    tree = tree_of(position.file)
    statement = tree.statement_at(position.line) if tree else None
    if tree is None or statement is None:
        return AddressUse()
    parts = expressions_of(statement)
    calls = [node for part in parts for node in ast.walk(part) if isinstance(node, ast.Call)]
    users = [_user_of(tree, call) for call in calls if giver in (None, _name_of(call))]
    return AddressUse(
        any(isinstance(user, ast.Call) for user in users) or (giver is None and bool(calls)),
        any(isinstance(user, ast.Return | ast.Lambda) for user in users),
        range(statement.lineno, 1 + max((part.end_lineno or 0 for part in parts), default=0)),
        bool(users) and all(isinstance(user, ast.Compare) for user in users),
    )


def _name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _user_of(tree: Tree, node: ast.AST) -> ast.AST | None:
    def keeps_address(outer: ast.AST) -> bool:
        if isinstance(outer, ast.BinOp):
            return isinstance(outer.op, ast.Add)
        return _name_of(outer) in _CONVERSIONS if isinstance(outer, ast.Call) else isinstance(outer, _PARTS)

    return next((outer for outer in tree.ancestors(node) if not keeps_address(outer)), None)
