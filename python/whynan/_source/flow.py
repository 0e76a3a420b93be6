"""Follows a value through the program's source, to see what becomes of its non-finite elements."""

from __future__ import annotations

import ast
import functools
import itertools
import re
from collections.abc import Sequence

from whynan._source.tree import FUNCTIONS, Position, Tree, Variable, expressions_of, text_of, tree_of

# Functions of NumPy, pandas, math and the frameworks.
_CONVERSIONS = {"numpy", "tolist", "item", "float", "asarray", "array", "from_dlpack", "device_get"}
_REDUCTIONS = "mean", "sum", "prod", "max", "min", "median", "std", "var", "percentile", "quantile"
_DROPS = {"nan_to_num", "fillna", "dropna", "masked_invalid", "nanargmax", "nanargmin"}
_DROPS |= {"nan" + name for name in _REDUCTIONS}
_TRUE_FOR_NUMBERS = {"isfinite": True, "notna": True, "isnan": False, "isinf": False, "isna": False}
_DESCRIPTIONS = {"len", "shape", "size", "dtype", "ndim"}
_COLLECTS = {"append", "extend"}
# Only to spare the search in most files: the tree decides.
_HANDLER = re.compile("|".join([*_DROPS, *_TRUE_FOR_NUMBERS, "where"]))


@functools.cache
def _mentions_handler(file: str) -> bool:
    return bool(_HANDLER.search(text_of(file)))


class Flow:
    def __init__(self, callers: Sequence[Position]) -> None:
        self.is_dropped = self.is_tested = self.is_used = self.is_retried = False
        self._fails_condition = False
        self._callers = list(callers)
        self._seen: set[ast.AST] = set()

    def from_statement(self, tree: Tree, statement: ast.stmt) -> None:
        parts = [part for part in expressions_of(statement) if not _is_target(part)]
        calls = [(node, tree.callee_of(node)) for part in parts for node in ast.walk(part)]
        drops = [node for node, _ in calls if _is_numpys_drop(tree, node)]
        around_drops = {outer for drop in drops for outer in tree.ancestors(drop)}
        conversions = [node for node, callee in calls if callee in _CONVERSIONS and node not in around_drops]
        if conversions:
            for conversion in conversions:
                self._follow(tree, conversion)
            # A number that only keeps a branch from being taken is like a trial that a search rejects.
            self.is_dropped |= self._fails_condition and not self.is_used
            return
        files = tree.file, *(caller.file for caller in self._callers)
        if not any(map(_mentions_handler, files)):
            self.is_used = True
            if isinstance(statement, ast.Assign):
                self._follow(tree, statement.value)  # to see whether it is cut
            return
        # The value is made or converted somewhere in the statement, so any of its variables may be it.
        self.is_dropped = bool(drops)
        self.is_tested = any(callee in _TRUE_FOR_NUMBERS for _, callee in calls)
        # What NumPy computes from a cleaned value may be the one that went bad.
        is_computed_on = any(_is_numpys(tree, node) and node not in drops for node in around_drops)
        for part in parts:
            if not drops or is_computed_on or _shows_variable(tree, part):
                self._follow(tree, part)

    def _follow(self, tree: Tree, node: ast.AST) -> None:
        """`node` is an expression that holds the value."""
        if node in self._seen:
            return
        self._seen.add(node)
        parent = tree.parents[node]
        is_receiver = isinstance(parent, ast.Attribute) and getattr(tree.parents[parent], "func", 0) is parent
        user = tree.parents[parent] if is_receiver or isinstance(parent, ast.keyword) else parent
        callee = user.attr if isinstance(user, ast.Attribute) else tree.callee_of(user)
        if callee in _DROPS:
            self.is_dropped = True
        elif callee in _TRUE_FOR_NUMBERS:
            self.is_tested = True
            self.is_dropped |= _filters(tree, user, _TRUE_FOR_NUMBERS[callee])
            self.is_retried |= _tries_again(tree, user, _TRUE_FOR_NUMBERS[callee])
        elif callee in _DESCRIPTIONS:
            pass
        elif isinstance(user, ast.Call):
            self._follow_call(tree, node, user)
        elif isinstance(user, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.For | ast.comprehension):
            for target in user.targets if isinstance(user, ast.Assign) else [user.target]:
                self._follow_target(tree, target, user)
        elif isinstance(user, ast.Return):
            self._follow_return(tree, user)
        elif isinstance(user, ast.Compare) and isinstance(tree.parents[user], ast.If):
            self._fails_condition = True
        elif isinstance(user, ast.expr):
            self._follow(tree, user)
        else:
            self.is_used = True

    def _follow_call(self, tree: Tree, node: ast.AST, call: ast.Call) -> None:
        own = tree.functions.get(call.func.id) if isinstance(call.func, ast.Name) else None
        place = next((index for index, argument in enumerate(call.args) if argument is node), -1)
        if own and 0 <= place < len(own.args.args):
            self._follow_uses(tree, tree.uses(own, ast.Name(own.args.args[place].arg), own.args.args[place]))
        elif isinstance(call.func, ast.Attribute) and call.func.attr in _COLLECTS and place >= 0:
            self._follow_target(tree, call.func.value, call)
        else:
            self._follow(tree, call)

    def _follow_target(self, tree: Tree, target: ast.expr, binding: ast.AST) -> None:
        while isinstance(target, ast.Subscript | ast.Starred):
            target = target.value
        if isinstance(target, ast.Tuple | ast.List):
            for item in target.elts:
                self._follow_target(tree, item, binding)
        elif not isinstance(target, Variable):
            self.is_used = True
        elif isinstance(binding, ast.comprehension | ast.For):
            loop = binding if isinstance(binding, ast.For) else tree.parents[binding]
            uses = [use for use in tree.uses(loop, target) if isinstance(use.ctx, ast.Load)]
            # An element that a condition leaves out is used nowhere else in the loop.
            filters = [use for use in uses if _is_filter_test(tree, use)]
            for use in filters or uses:
                self._follow(tree, use)
        elif isinstance(target, ast.Attribute):
            self._follow_uses(tree, [use for use in tree.uses(tree.root, target) if not _is_target(use)])
        else:
            self._follow_uses(tree, tree.uses(tree.scope_of(target), target, binding))

    def _follow_uses(self, tree: Tree, uses: list[Variable]) -> None:
        is_filtered = any(_is_filter_test(tree, use) for use in uses)
        reads = list(itertools.takewhile(lambda use: not _is_target(use), uses))
        # Which elements it keeps shows only when it runs.
        self.is_dropped |= bool(reads) and all(_is_cut(tree, use) for use in reads)
        for use in uses:
            parent = tree.parents[use]
            is_picked = isinstance(parent, ast.Subscript) or tree.callee_of(parent) == "where"
            if _is_target(use) and not isinstance(parent, ast.AugAssign):
                return  # from here on it is another value
            if is_filtered and is_picked and _is_target(parent):
                self.is_dropped = True  # replaced in place
                return
            if not (is_filtered and is_picked) and not _is_target(use) and not _is_added_to(tree, use):
                self._follow(tree, use)

    def _follow_return(self, tree: Tree, statement: ast.Return) -> None:
        function = tree.scope_of(statement)
        name = function.name if isinstance(function, FUNCTIONS) else ""
        for caller in self._callers:
            outer = tree_of(caller.file)
            site = outer.statement_at(caller.line) if outer else None
            nodes = [node for part in expressions_of(site) for node in ast.walk(part)] if site else []
            calls = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func).endswith(name)]
            if outer and calls:
                for call in calls:
                    self._follow(outer, call)
                return
        self.is_used = True


def _is_target(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _is_added_to(tree: Tree, use: ast.AST) -> bool:
    parent = tree.parents[use]
    return isinstance(parent, ast.Attribute) and parent.attr in _COLLECTS


def _is_numpys(tree: Tree, node: ast.AST) -> bool:
    function = node.func if isinstance(node, ast.Call) else None
    while isinstance(function, ast.Attribute):
        function = function.value
    is_numpys = isinstance(function, ast.Name) and tree.packages.get(function.id) == "numpy"
    return is_numpys and tree.callee_of(node) not in _CONVERSIONS


def _is_numpys_drop(tree: Tree, node: ast.AST) -> bool:
    """A framework's own `where` or `nanmean` has run before the value left it, and so has not cleaned it."""
    return _is_numpys(tree, node) and (tree.callee_of(node) in _DROPS or tree.callee_of(node) == "where")


def _shows_variable(tree: Tree, node: ast.AST) -> bool:
    """Whether some variable reaches the expression's value without being cleaned or only tested."""
    if isinstance(node, ast.Name):
        return node.id not in tree.imported
    if _is_numpys_drop(tree, node) or tree.callee_of(node) in _TRUE_FOR_NUMBERS:
        return False
    parts = ast.iter_child_nodes(node)
    return any(
        _shows_variable(tree, p)
        for p in parts
        if not isinstance(p, ast.Name) or p is not getattr(node, "func", None)
    )


def _is_cut(tree: Tree, use: ast.AST) -> bool:
    """Whether only the rows that pass a condition are read, or those up to a computed length."""
    parent = tree.parents[use]
    if not isinstance(parent, ast.Subscript) or parent.value is not use or _is_target(parent):
        return False
    index = (
        parent.slice.elts[0] if isinstance(parent.slice, ast.Tuple) and parent.slice.elts else parent.slice
    )
    if isinstance(index, ast.Slice):
        return index.lower is None and not isinstance(index.upper, ast.Constant | ast.UnaryOp | None)
    return any(isinstance(node, ast.Compare) for node in ast.walk(index))


def _tries_again(tree: Tree, test: ast.AST, is_true_for_numbers: bool) -> bool:
    """Whether a test's outcome keeps a loop going until the value is finite."""
    parent = tree.parents[test]
    if isinstance(parent, ast.UnaryOp):
        return _tries_again(tree, parent, not is_true_for_numbers)
    name = parent.attr if isinstance(parent, ast.Attribute) else tree.callee_of(parent)
    if name in ("all", "any"):
        return _tries_again(tree, parent, is_true_for_numbers)
    if isinstance(parent, ast.While):
        return not is_true_for_numbers
    is_in_loop = any(isinstance(outer, ast.For | ast.While) for outer in tree.ancestors(parent))
    if not isinstance(parent, ast.If) or not is_in_loop:
        return False
    if_finite = parent.body if is_true_for_numbers else parent.orelse
    return bool(if_finite) and isinstance(if_finite[-1], ast.Break | ast.Return)


def _is_filter_test(tree: Tree, use: ast.AST) -> bool:
    test = tree.parents[use]
    while isinstance(test, ast.Subscript) and test.slice is not use:  # an entry of a record
        use, test = test, tree.parents[test]
    callee = tree.callee_of(test)
    return callee in _TRUE_FOR_NUMBERS and _filters(tree, test, _TRUE_FOR_NUMBERS[callee])


def _filters(tree: Tree, test: ast.AST, is_true_for_numbers: bool) -> bool:
    """Whether a test's outcome picks elements, as in `x[~isnan(x)]`, and does not judge them as a whole."""
    parent = tree.parents[test]
    if isinstance(parent, ast.UnaryOp) or tree.callee_of(parent) == "logical_not":
        return _filters(tree, parent, not is_true_for_numbers)
    if isinstance(parent, ast.BinOp | ast.BoolOp | ast.Tuple):
        return _filters(tree, parent, is_true_for_numbers)
    if isinstance(parent, ast.Subscript):
        return parent.slice is test and is_true_for_numbers != _is_target(parent)
    if isinstance(parent, ast.comprehension):
        return is_true_for_numbers
    if isinstance(parent, ast.If):
        is_in_loop = any(isinstance(outer, ast.For) for outer in tree.ancestors(parent))
        return is_in_loop and is_true_for_numbers != isinstance(parent.body[-1], ast.Continue)
    if isinstance(parent, ast.Assign) and isinstance(mask := parent.targets[0], ast.Name):
        uses = [use for use in tree.uses(tree.scope_of(mask), mask, parent) if not _is_target(use)]
        return any(_filters(tree, use, is_true_for_numbers) for use in uses)
    return isinstance(parent, ast.IfExp) or tree.callee_of(parent) == "where"
