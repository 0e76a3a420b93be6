"""JAX's primitives by their neutral names."""

from __future__ import annotations

from functools import cache

from whynan import _core
from whynan._core import Place, define_op
from whynan._jax.context import Context

TESTS = {"is_finite", "eq", "ne"}


def neutral_name(primitive: str) -> str:
    return _core.neutral_name(_core.Runtime.JAX, primitive)


@cache
def op_for(primitive: str, composite: str = "", is_mute: bool = False) -> int:
    """A test that `is_mute` is JAX's own, and does not mean that the program looks out for NaN."""
    name = neutral_name(primitive)
    if is_mute:
        return define_op("compare", True)
    return define_op(composite or name, False, name)


def place_of(primitive: str, context: Context, iteration: tuple[int, ...], passes_on: bool = False) -> Place:
    """An op `passes_on` if it reads a non-finite value of the forward pass."""
    forward = context.derivative_of(primitive, passes_on)
    is_backward = bool(forward) or context.is_transposed
    is_mute = primitive in TESTS and (is_backward or context.tests_for_itself)
    return Place(
        op_for(primitive, "" if forward else context.composite, is_mute),
        context.stack,
        op_for(forward, context.composite) if forward else 0,
        is_backward,
        context.is_differentiated and not is_backward,
        iteration,
    )
