"""Hooks on differentiation: which value is a loss, and which line and op a derivative belongs to."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from whynan._jax.internals import (
    DERIVATIVE,
    FOLDER,
    RULE,
    ad,
    api,
    partial_eval,
    sources,
)
from whynan._patches import Patches, as_program, as_whynan


def on_gradient(patches: Patches, around: Callable[[Callable[[], Any], Any], Any]) -> None:
    """`around` gets the forward pass of each grad and value_and_grad to run, and its weights."""

    def make(original: Any) -> Any:
        def vjp(function: Any, *weights: Any, **options: Any) -> Any:
            forward = functools.partial(original, function, *weights, **options)
            is_of_loss = sys._getframe(1).f_code.co_name == "value_and_grad_f"
            return around(forward, weights) if is_of_loss else forward()

        return vjp

    constants = getattr(api.value_and_grad, "__wrapped__", api.value_and_grad).__code__.co_consts
    (code,) = (code for code in constants if getattr(code, "co_name", "") == "value_and_grad_f")
    (name,) = {"vjp", "_vjp"}.intersection(code.co_names)
    patches.replace(api, name, make)


def mark_derivatives(patches: Patches, entered: Collection[str]) -> None:
    """JAX computes part of a derivative in the forward pass, and only the name stack can tell which."""

    def marked(scope: str, rule: Any) -> Any:
        @as_whynan
        def run(*args: Any, **params: Any) -> Any:
            with sources.extend_name_stack(scope):
                return as_program(rule)(*args, **params)

        return rule and run

    rules = ad.primitive_jvps
    originals = {primitive: rule for primitive, rule in rules.items() if primitive.name not in entered}
    patches.callback(rules.update, originals)
    for primitive, rule in originals.items():
        if getattr(rule, "func", None) in (ad.standard_jvp, ad.standard_jvp2):
            terms = [marked(DERIVATIVE + primitive.name, term) for term in rule.args[0]]
            rules[primitive] = functools.partial(rule.func, terms, *rule.args[1:])
        elif not isinstance(rule, functools.partial):  # the others are linear, or do the op in other terms
            rules[primitive] = marked(RULE + primitive.name, rule)


@contextlib.contextmanager
def _own_lines() -> Iterator[None]:
    state = sources._source_info_context
    outer = state.context
    state.context = sources.SourceInfo(None, outer.name_stack)
    try:
        yield
    finally:
        state.context = outer


def keep_own_lines(patches: Patches) -> None:
    """While JAX transforms an op, all that it traces takes that op's line, and keeps it in the caches."""

    class Both:
        def __init__(self, reset: Any) -> None:
            self._reset, self._entered = reset, contextlib.ExitStack()

        @as_whynan
        def __enter__(self) -> None:
            self._entered.enter_context(_own_lines())
            self._entered.enter_context(self._reset)

        @as_whynan
        def __exit__(self, *_: object) -> None:
            self._entered.close()

    def reset_name_stack(original: Any) -> Any:
        tracers = "trace_to_jaxpr", "trace_to_jaxpr_nocache"
        return lambda: Both(original()) if sys._getframe(1).f_code.co_name in tracers else original()

    def lines_for(rule: Any) -> contextlib.AbstractContextManager[None]:
        """A rule of JAX's own is best known by the line that it is the derivative of."""
        file = getattr(getattr(rule, "debug_info", None), "func_filename", None) or FOLDER
        return contextlib.nullcontext() if file.startswith(FOLDER) else _own_lines()

    def trace_rule(original: Any) -> Any:
        def trace(fun: Any, *args: Any, **options: Any) -> Any:
            with lines_for(fun):
                return original(fun, *args, **options)

        return trace

    @as_whynan
    def run_backward_rule(*args: Any, **params: Any) -> Any:
        with lines_for(params.get("bwd")):
            return as_program(transpose)(*args, **params)

    patches.replace(sources, "reset_name_stack", reset_name_stack)
    patches.replace(partial_eval, "trace_to_jaxpr_dynamic", trace_rule)
    (rules,) = (table for table in (ad.primitive_transposes, ad.fancy_transposes) if ad.custom_lin_p in table)
    transpose, rules[ad.custom_lin_p] = rules[ad.custom_lin_p], run_backward_rule
    patches.callback(rules.__setitem__, ad.custom_lin_p, transpose)
