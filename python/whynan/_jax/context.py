"""Where an equation stands: its lines, its module and its pass, with those of the calls around it."""

from __future__ import annotations

import os
from functools import cache, cached_property
from typing import Any

from whynan._core import Role, Runtime
from whynan._jax.internals import DERIVATIVE, FOLDER, OWN_SCOPE, RULE, current_source, frames_of, scopes_of
from whynan._stacks import Line, define_stack, is_library, is_op_wrapper, line_of, outside_frames

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Functions that JAX takes apart. What goes wrong inside one is told by its name.
_COMPOSITES = {
    "softmax",
    "log_softmax",
    "logsumexp",
    "mean",
    "var",
    "std",
    "hypot",
    "logit",
    "xlogy",
    "sum",
    "inv",
    "solve",
    "slogdet",
    "prod",
    "cumprod",
    "where",
    "full",
}
# Where JAX tests for NaN and infinity for its own purposes.
_SELF_TESTING = tuple(
    os.path.join(FOLDER, "_src", part)
    for part in ("ops", "nn", "scipy", "random", "lax/other.py", "lax/special.py", "numpy/linalg.py")
)
_REDUCTIONS = os.path.join(FOLDER, "_src", "numpy", "reductions.py")
_OPTIMIZERS = "/optax/", "/optimizers/", "/example_libraries/optimizers.py"
_MAX_CALL_SITES = 256


class Context:
    def __init__(self, lines: tuple[Line, ...], scopes: tuple[str, ...]) -> None:
        self._lines = lines  # innermost first, JAX's own among them
        self._scopes = scopes
        self._inner: dict[Any, Context] = {}

    def of(self, eqn: Any) -> Context:
        if eqn not in self._inner:
            source = eqn.source_info
            self._inner[eqn] = Context(_lines_of(source) + self._lines, self._scopes + scopes_of(source))
        return self._inner[eqn]

    @cached_property
    def stack(self) -> int:
        shown = tuple(line for line in self._lines if not _is_jax(line) and not is_op_wrapper(line))
        modules = [scope for scope in self._scopes if _is_module(scope)]
        file = shown[0].file if shown else ""
        updates = any(part in file for part in _OPTIMIZERS) and "/losses/" not in file
        return _stack_for(shown, "/".join(modules), Role.OPTIMIZER if updates else Role.PLAIN)

    @cached_property
    def _inside_jax(self) -> list[Line]:
        """The frames below the innermost line that is not JAX's."""
        count = next((i for i, line in enumerate(self._lines) if not _is_jax(line)), len(self._lines))
        return list(self._lines[:count])

    @cached_property
    def composite(self) -> str:
        names = (line.function.strip("_").removesuffix("_deprecated") for line in reversed(self._inside_jax))
        return next((name for name in names if name in _COMPOSITES), "")

    @cached_property
    def tests_for_itself(self) -> bool:
        callers = self._lines[len(self._inside_jax) :][:1]
        return any(line.file.startswith(_SELF_TESTING) for line in self._inside_jax) or any(
            is_line_search(line.file) for line in callers
        )

    @cached_property
    def is_in_reduction(self) -> bool:
        return any(line.file == _REDUCTIONS for line in self._inside_jax)

    def derivative_of(self, primitive: str, passes_on: bool) -> str:
        """The primitive whose built-in derivative an op is part of, if any."""
        for scope in self._scopes:
            if scope.startswith(DERIVATIVE):
                return scope.removeprefix(DERIVATIVE)
            # Such a rule also prepares the op's operands and trims its results.
            if scope.startswith(RULE) and (
                self.is_transposed or not (passes_on or scope == RULE + primitive)
            ):
                return scope.removeprefix(RULE)
        return ""

    @cached_property
    def is_transposed(self) -> bool:
        return "transpose()" in self._scopes

    @cached_property
    def is_differentiated(self) -> bool:
        return "jvp()" in self._scopes


def live_context(known: dict[object, Context]) -> Context:
    """That of the call that is being made. `known` remembers it."""
    source = current_source()
    lines = _lines_of(source) if source.traceback else tuple(map(line_of, outside_frames()))
    key = lines, scopes_of(source)
    if len(known) >= _MAX_CALL_SITES:
        known.clear()
    return known.get(key) or known.setdefault(key, Context(*key))


def _lines_of(source: Any) -> tuple[Line, ...]:
    return tuple(
        Line(code.co_filename, number, code.co_name)
        for code, number in frames_of(source)
        if not code.co_filename.startswith(_OURS)
    )


@cache
def is_line_search(file: str) -> bool:
    return is_library(file) and "linesearch" in os.path.basename(file).replace("_", "")


def _is_jax(line: Line) -> bool:
    is_optimizer = line.file.endswith(_OPTIMIZERS[-1])
    return (line.file.startswith(FOLDER) and not is_optimizer) or line.file.endswith(os.sep + "contextlib.py")


def _is_module(scope: str) -> bool:
    """Flax names a scope after each module. JAX's own are transformations, einsum's formula and the like."""
    is_ours = scope.startswith(OWN_SCOPE) or scope == "rematted_computation"
    return not is_ours and scope.replace(".", "_").isidentifier()


@cache
def _stack_for(lines: tuple[Line, ...], name: str, role: Role) -> int:
    return define_stack(lines, Runtime.JAX, name, role)
