"""JAX's primitives by their neutral names."""

from __future__ import annotations

from functools import cache

from whynan._core import Place, define_op
from whynan._jax.context import Context

_NAMES = {
    "add_any": "add",
    "broadcast_in_dim": "broadcast_to",
    "concatenate": "cat",
    "conv_general_dilated": "convolution",
    "convert_element_type": "cast",
    "copy": "clone",
    "custom_linear_solve": "solve",
    "dot_general": "matmul",
    "erf_inv": "erfinv",
    "integer_pow": "pow",
    "is_finite": "isfinite",
    "logistic": "sigmoid",
    "max": "maximum",
    "min": "minimum",
    "reduce_max": "amax",
    "reduce_min": "amin",
    "reduce_prod": "prod",
    "reduce_sum": "sum",
    "reduce_window_max": "max_pool",
    "reduce_window_sum": "avg_pool",
    "rem": "remainder",
    "rev": "reverse",
    "scatter-add": "scatter_add",
    "select_n": "where",
    "subtract": "sub",
    "top_k": "topk",
}
# Ops that the table lacks, or that differ from their namesakes there: JAX's sign gives NaN for NaN.
_LIKE = {
    **dict.fromkeys(["dynamic_slice", "dynamic_update_slice", "unstack", "reduce_window_min"], "slice"),
    **dict.fromkeys(
        ["scatter-max", "scatter-min", "select_and_scatter_add", "select_and_gather_add"], "slice"
    ),
    "approx_top_k": "topk",
    "lgamma": "digamma",
    "psum": "add",
    "reduce_precision": "abs",
    "scatter-sub": "scatter_add",
    "select": "slice",
    "sign": "clone",
}
_ELEMENTWISE = {
    *("atan", "atan2", "asinh", "sin", "cos", "tan", "tanh", "erf", "cbrt", "floor", "ceil", "round"),
    *("real", "imag", "complex", "conj", "nextafter", "igamma", "igammac", "polygamma", "zeta"),
}
TESTS = {"is_finite", "eq", "ne"}


def neutral_name(primitive: str) -> str:
    return _NAMES.get(primitive, primitive)


@cache
def op_for(primitive: str, composite: str = "", is_mute: bool = False) -> int:
    """A test that `is_mute` is JAX's own, and does not mean that the program looks out for NaN."""
    name = neutral_name(primitive)
    if is_mute:
        return define_op("compare", True)
    return define_op(composite or name, primitive in _ELEMENTWISE, _LIKE.get(primitive, name))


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
