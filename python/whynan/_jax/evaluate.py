"""Runs one equation, or one loop body, on NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from whynan._jax.internals import core, jax
from whynan._jax.jaxprs import is_key


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


# XLA takes 10 ms or more to compile an op. These have the same results in NumPy.
MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "reshape": lambda x, *, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(
        new_sizes
    ),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "slice": _slice,
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "convert_element_type": np.asarray,
    "div": np.divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
}
_PLAIN_FLOATS = np.float16, np.float32, np.float64
_SCATTERS = {"scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
_SCATTER_OPTIONS = "dimension_numbers", "mode"


def evaluate(eqn: Any, operands: Sequence[Any], wide: np.dtype[Any] | None = None) -> list[Any]:
    """With `wide`, the floating-point operands and results are of that type."""
    name = eqn.primitive.name
    result = eqn.outvars[0].aval if eqn.outvars else None
    if name in MOVES and not is_key(result):
        return [np.asarray(MOVES[name](*operands, **eqn.params), operands[-1].dtype, order="C")]
    is_plain = name in ARITHMETIC and all(operand.dtype in _PLAIN_FLOATS for operand in operands)
    if (
        is_plain
        and result is not None
        and result.dtype in (*_PLAIN_FLOATS, bool)
        and not eqn.params.get("out_dtype")
    ):
        with np.errstate(all="ignore"):
            exact = np.asarray(ARITHMETIC[name](*operands))
            return [_flushed(exact.astype(result.dtype)) if wide is None else exact]
    params = tuple((key, _replayed(key, value, wide)) for key, value in eqn.params.items())
    if wide is not None and name in _SCATTERS:  # its way to combine two numbers has their types
        function = _compiled_scatter(name, *(eqn.params[key] for key in _SCATTER_OPTIONS))
    else:
        function = _compiled_op(eqn.primitive, params, tuple(_key_type(var.aval) for var in eqn.invars))
    with jax.enable_x64(
        wide is not None or jax.config.jax_enable_x64 or any(o.dtype.itemsize == 8 for o in operands)
    ):
        return [np.asarray(result) for result in function(*operands)]


def _flushed(array: Any) -> Any:
    """XLA's code for CPUs and TPUs has no subnormal float32 or float64."""
    if array.dtype in (np.float32, np.float64) and jax.default_backend() != "gpu":
        array[np.abs(array) < np.finfo(array.dtype).tiny] *= 0
    return array


def _replayed(key: str, value: Any, wide: np.dtype[Any] | None) -> Any:
    if key in ("sharding", "out_sharding"):  # a replay is on one device
        return None
    is_float_type = isinstance(value, np.dtype) and jax.dtypes.issubdtype(value, np.floating)
    return wide if wide is not None and is_float_type else value


def _key_type(aval: Any) -> Any:
    return aval.dtype if is_key(aval) else None


def _as_key(integers: Any, dtype: Any) -> Any:
    return jax.random.wrap_key_data(integers, impl=jax.random.key_impl(jax.numpy.zeros((), dtype)))


def _on_stored(function: Callable[..., Any], key_types: Sequence[Any]) -> Any:
    """Compiles `function`, which then takes and gives random keys as their integers."""

    def run(*operands: Any) -> list[Any]:
        typed = [
            operand if dtype is None else _as_key(operand, dtype)
            for operand, dtype in zip(operands, key_types, strict=True)
        ]
        return [jax.random.key_data(result) if is_key(result) else result for result in function(*typed)]

    return jax.jit(run)


@lru_cache(1024)
def _compiled_op(primitive: Any, params: tuple[tuple[str, Any], ...], key_types: tuple[Any, ...]) -> Any:
    def run(*operands: Any) -> Any:
        results = primitive.bind(*operands, **primitive.get_bind_params(dict(params)))
        return results if primitive.multiple_results else [results]

    return _on_stored(run, key_types)


@lru_cache(64)
def _compiled_scatter(name: str, numbers: Any, mode: Any) -> Any:
    scatter = getattr(jax.lax, name.replace("-", "_"))
    return jax.jit(lambda *operands: [scatter(*operands, numbers, mode=mode)])


def compiled(closed: Any) -> Callable[..., list[Any]]:
    function = _on_stored(core.jaxpr_as_fun(closed), [_key_type(aval) for aval in closed.in_avals])
    return lambda *operands: [np.asarray(result) for result in function(*operands)]
