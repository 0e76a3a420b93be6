"""Primitives in NumPy, which need no compiling. Each may differ from XLA's in its last bits."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from whynan._jax.evaluate import ARITHMETIC, MOVES

Form = Callable[..., Any]


def _dot_general(left: Any, right: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    def as_matrices(x: Any, summed: Any, batch: Any) -> tuple[Any, list[int]]:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        return x.transpose(*batch, *free, *summed).reshape(sizes), [x.shape[axis] for axis in free]

    summed, batch = dimension_numbers
    (a, rows), (b, columns) = map(as_matrices, (left, right), summed, batch)
    return (a @ b.swapaxes(1, 2)).reshape([*(left.shape[axis] for axis in batch[0]), *rows, *columns])


def _window(x: Any, starts: Any, sizes: Any) -> tuple[slice, ...]:
    """JAX moves a window that would reach outside."""
    firsts = [
        min(max(int(at), 0), whole - size) for at, whole, size in zip(starts, x.shape, sizes, strict=True)
    ]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _dynamic_update_slice(x: Any, update: Any, *starts: Any) -> Any:
    updated = x.copy()
    updated[_window(x, starts, update.shape)] = update
    return updated


def _pad(x: Any, filler: Any, *, padding_config: Any) -> Any:
    shape, placed, kept = [], [], []
    for size, (low, high, between) in zip(x.shape, padding_config, strict=True):
        spread, first = size + max(size - 1, 0) * between, max(low, 0)
        shape.append(first + spread + max(high, 0))
        placed.append(slice(first, first + spread, between + 1))
        kept.append(slice(max(-low, 0), shape[-1] + min(high, 0)))
    padded = np.full(shape, filler, x.dtype)
    padded[tuple(placed)] = x
    return padded[tuple(kept)]


def _places(shape: Any, indices: Any, numbers: Any, sizes: Any) -> tuple[Any, Any]:
    """For each element of the windows, its flat index in the operand, and whether its window lies inside.

    A gather and a scatter list their `numbers` alike. `sizes` has a window's size along each axis.
    """
    window_axes, collapsed, indexed, batched, batched_indices = numbers
    rank = len(window_axes) + indices.ndim - 1
    batch_axes = [axis for axis in range(rank) if axis not in window_axes]
    spanned = [axis for axis in range(len(shape)) if axis not in (*collapsed, *batched)]
    counted = dict(zip(spanned, window_axes, strict=True))
    counted.update((axis, batch_axes[at]) for axis, at in zip(batched, batched_indices, strict=True))
    flat = np.expand_dims(np.zeros(indices.shape[:-1], np.int64), window_axes)
    is_inside = np.True_
    for axis, size in enumerate(shape):
        flat = flat * size
        if axis in indexed:
            start = np.expand_dims(indices[..., indexed.index(axis)].astype(np.int64), window_axes)
            moved = start.clip(0, size - sizes[axis])
            flat, is_inside = flat + moved, is_inside & (moved == start)
        if axis in counted:
            steps = np.arange(size if axis in batched else sizes[axis])
            flat = flat + steps.reshape([-1 if at == counted[axis] else 1 for at in range(rank)])
    return flat, is_inside


def _gather(
    x: Any, indices: Any, *, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any, **_: Any
) -> Any:
    flat, is_inside = _places(x.shape, indices, dimension_numbers, slice_sizes)
    picked = x.take(flat)
    return (
        np.where(is_inside, picked, np.array(fill_value, x.dtype)) if mode.name == "FILL_OR_DROP" else picked
    )


def _scatter_add(x: Any, indices: Any, terms: Any, *, dimension_numbers: Any, mode: Any, **_: Any) -> Any:
    window_axes, inserted, _indexed, batched, _batched_indices = dimension_numbers
    spans = (terms.shape[axis] for axis in window_axes)
    sizes = [1 if axis in (*inserted, *batched) else next(spans) for axis in range(x.ndim)]
    flat, is_inside = _places(x.shape, indices, dimension_numbers, sizes)
    total = x.flatten()
    np.add.at(
        total, np.ravel(flat), np.where(is_inside | (mode.name == "CLIP"), terms, x.dtype.type(0)).ravel()
    )
    return total.reshape(x.shape)


def _iota(*, shape: Any, dimension: int, **_: Any) -> Any:
    numbers = np.arange(shape[dimension])
    return MOVES["broadcast_in_dim"](numbers, shape=shape, broadcast_dimensions=[dimension])


def _select(which: Any, *cases: Any) -> Any:
    return np.where(which, *cases[::-1]) if which.dtype == bool else MOVES["select_n"](which, *cases)


def _cumsum(x: Any, *, axis: int, reverse: bool) -> Any:
    # XLA adds in a tree, which loses far less than one sum after another in the same type.
    terms = x.astype(np.float64) if x.dtype.kind == "f" else x
    return np.flip(np.flip(terms, axis).cumsum(axis), axis) if reverse else terms.cumsum(axis)


def _sum(x: Any, *, axes: Any, **_: Any) -> Any:
    return x.sum(tuple(axes), np.float64 if x.dtype.kind == "f" else None)


def _divide(x: Any, y: Any) -> Any:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _reduction(function: Form) -> Form:
    return lambda x, *, axes, **_: function(x, tuple(axes))


def _elementwise(function: Form) -> Form:
    return lambda *operands, **_: function(*operands)


_ELEMENTWISE: dict[str, Form] = {
    **ARITHMETIC,
    **{name: getattr(np, name) for name in ("ceil", "cos", "exp", "exp2", "expm1", "floor", "log", "log1p")},
    **{name: getattr(np, name) for name in ("sign", "sin", "tan", "tanh")},
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "div": _divide,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": lambda x, y: np.power(x, y.astype(x.dtype)),
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_FORMS: dict[str, Form] = {
    **MOVES,
    **{name: _elementwise(function) for name, function in _ELEMENTWISE.items()},
    "argmax": lambda x, *, axes, **_: x.argmax(axes[0]),
    "argmin": lambda x, *, axes, **_: x.argmin(axes[0]),
    "cumsum": _cumsum,
    "dot_general": _dot_general,
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x, starts, slice_sizes)].copy(),
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "integer_pow": lambda x, *, y: x**y,
    "iota": _iota,
    "pad": _pad,
    "reduce_and": _reduction(np.all),
    "reduce_max": _reduction(np.max),
    "reduce_min": _reduction(np.min),
    "reduce_or": _reduction(np.any),
    "reduce_sum": _sum,
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "scatter-add": _scatter_add,
    "select_n": _select,
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "stack": lambda *parts, axis: np.stack(parts, axis),
}


@functools.cache
def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype.name in _FLOATS)


_FLOATS = "float16", "bfloat16", "float32", "float64"


def has_numpy_form(eqn: Any) -> bool:
    avals = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
    return eqn.primitive.name in _FORMS and all(_is_plain(aval.dtype) and aval.size for aval in avals)


def in_numpy(eqn: Any, operands: list[Any]) -> list[Any]:
    """The caller rounds the results to their types. As in XLA, an op in 16 bits computes in float32."""
    name = eqn.primitive.name
    if name not in MOVES:
        operands = [x.astype(np.float32) if x.dtype.kind in "fV" and x.itemsize == 2 else x for x in operands]
    results = _FORMS[name](*operands, **eqn.params)
    return results if eqn.primitive.multiple_results else [results]
