"""A source file's syntax tree, with the links that `ast` leaves out."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator
from typing import NamedTuple

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_ESCAPE = re.compile(r"""(\\[\\'"\n])|\\""")
Variable = ast.Name | ast.Attribute


class Position(NamedTuple):
    file: str
    line: int


class Tree:
    def __init__(self, file: str, root: ast.Module) -> None:
        self.file = file
        self.root = root
        self.parents: dict[ast.AST, ast.AST] = {}
        self.imported: dict[str, str] = {}  # each name that an import binds, and the name that it had
        self.packages: dict[str, str] = {}  # and the package that it came from
        self.functions: dict[str, ast.FunctionDef | ast.AsyncFunctionDef] = {}
        self._statements: dict[int, ast.stmt] = {}
        self._uses: dict[ast.AST, dict[str, list[Variable]]] = {}
        for node in ast.walk(root):  # outer ones first, so that a line gets its innermost statement
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.alias):
                name = node.asname or node.name.partition(".")[0]
                self.imported[name] = node.name
                self.packages[name] = (getattr(self.parents[node], "module", "") or node.name).partition(".")[
                    0
                ]
            elif isinstance(node, FUNCTIONS):
                self.functions[node.name] = node
            if isinstance(node, ast.stmt):
                self._add_statement(node)

    def _add_statement(self, statement: ast.stmt) -> None:
        last = max((part.end_lineno or 0 for part in expressions_of(statement)), default=statement.lineno)
        for line in range(statement.lineno, last + 1):
            # In `while error > 1: step()`, the header comes first.
            if not isinstance(self._statements.get(line), ast.While):
                self._statements[line] = statement

    def statement_at(self, line: int) -> ast.stmt | None:
        return self._statements.get(line)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def scope_of(self, node: ast.AST) -> ast.AST:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, FUNCTIONS)), self.root)

    def uses(self, scope: ast.AST, variable: Variable, after: ast.AST | None = None) -> list[Variable]:
        """In the order in which they run: an assignment reads its value before it writes its target."""
        if scope not in self._uses:
            self._uses[scope] = {}
            for node in _in_order(scope):
                if isinstance(node, Variable):
                    self._uses[scope].setdefault(_path_of(node), []).append(node)
        start = getattr(after, "end_lineno", 0), getattr(after, "end_col_offset", 0)
        found = self._uses[scope].get(_path_of(variable), [])
        return [use for use in found if (use.lineno, use.col_offset) >= start]

    def callee_of(self, node: ast.AST) -> str:
        """The name of the library function or method that a call runs, whatever it was imported as."""
        function = node.func if isinstance(node, ast.Call) else None
        if isinstance(function, ast.Attribute):
            return function.attr
        if isinstance(function, ast.Name) and function.id not in self.functions:
            return self.imported.get(function.id, function.id)
        return ""


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    parts = list(ast.iter_child_nodes(node))
    for part in reversed(parts) if isinstance(node, ast.Assign) else parts:
        yield from _in_order(part)


def _path_of(node: ast.AST) -> str:
    return (
        f"{_path_of(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")
    )


def expressions_of(statement: ast.stmt) -> list[ast.expr]:
    """Its own, without those of the statements in its body."""
    parts = (p.context_expr if isinstance(p, ast.withitem) else p for p in ast.iter_child_nodes(statement))
    return [part for part in parts if isinstance(part, ast.expr)]


def text_of(file: str) -> str:
    return "".join(linecache.getlines(file))


def parse(file: str) -> Tree | None:
    try:
        # Python has warned of a string's invalid escapes once already, and no fact depends on them.
        return Tree(file, ast.parse(_ESCAPE.sub(lambda found: found[1] or "_", text_of(file)), file))
    except (SyntaxError, ValueError, RecursionError):
        return None


tree_of = functools.lru_cache(64)(parse)
