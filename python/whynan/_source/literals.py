"""Which statements write out an infinity or a NaN."""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Iterable

from whynan._source.tree import Position, Tree, expressions_of, parse, text_of

# Only to spare parsing most of a library's files: the tree decides.
_MAY_HAVE_ONE = re.compile(r"\b(?:inf|infinity|nan)\b|\de\+?\d{3}", re.IGNORECASE)
_CONSTANTS = {"inf": math.inf, "infty": math.inf, "ninf": math.inf, "nan": math.nan}
_FLOAT_TYPES = {"float", "float16", "float32", "float64"}
Kinds = tuple[bool, bool]  # an infinity, a NaN


def written_at(position: Position) -> Kinds:
    return _lines_of(position.file).get(position.line, (False, False))


@functools.cache
def _lines_of(file: str) -> dict[int, Kinds]:
    text = text_of(file)
    tree = parse(file) if _MAY_HAVE_ONE.search(text) else None
    if tree is None:
        return {}
    literals = _Literals(tree)
    statements = {line: tree.statement_at(line) for line in range(1, text.count("\n") + 2)}
    kinds = {one: literals.among(expressions_of(one)) for one in set(statements.values()) if one}
    return {line: kinds[one] for line, one in statements.items() if one and any(kinds[one])}


class _Literals:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        # What each variable is bound to. An attribute is known by its last name, in any scope.
        self._bound: dict[tuple[ast.AST | None, str], list[ast.expr | None]] = {}
        for node, parent in tree.parents.items():
            if isinstance(node, ast.arg):
                self._bound.setdefault((tree.scope_of(node), node.arg), []).append(None)
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                value = parent.value if isinstance(parent, ast.Assign | ast.AnnAssign) else None
                is_member = isinstance(node, ast.Attribute) or isinstance(tree.parents[parent], ast.ClassDef)
                key = None if is_member else tree.scope_of(node), _name_of(node)
                self._bound.setdefault(key, []).append(value)

    def among(self, expressions: Iterable[ast.expr]) -> Kinds:
        values = [
            value for whole in expressions for part in ast.walk(whole) for value in self._values(part, 3)
        ]
        return any(map(math.isinf, values)), any(map(math.isnan, values))

    def _values(self, node: ast.AST | None, depth: int) -> list[float]:
        """The numbers that a constant expression holds. A variable counts if it is only ever bound to one."""
        if isinstance(node, ast.Constant):
            return [node.value] if isinstance(node.value, float) else []
        if isinstance(node, ast.UnaryOp):
            return self._values(node.operand, depth)
        if isinstance(node, ast.List | ast.Tuple):
            return [value for item in node.elts for value in self._values(item, depth)]
        if isinstance(node, ast.Call) and self._tree.callee_of(node) in _FLOAT_TYPES and node.args:
            text = str(getattr(node.args[0], "value", "")).strip(" +-").lower()
            return [float(text)] if text in ("inf", "infinity", "nan") else []
        if not isinstance(node, ast.Name | ast.Attribute) or not isinstance(node.ctx, ast.Load):
            return []
        name = _name_of(node)
        scopes = [None] if isinstance(node, ast.Attribute) else [*self._tree.ancestors(node)]
        bindings = next((self._bound[scope, name] for scope in scopes if (scope, name) in self._bound), [])
        if bindings:
            values = [self._values(value, depth - 1) for value in bindings] if depth else []
            return [value for some in values for value in some] if all(values) else []
        library_name = name if isinstance(node, ast.Attribute) else self._tree.imported.get(name, "")
        return [_CONSTANTS[library_name.lower()]] if library_name.lower() in _CONSTANTS else []


def _name_of(node: ast.Name | ast.Attribute) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr
