"""One small array, computed by ordinary reductions, that says whether a call's values were finite.

It holds the largest magnitude of each checked output, or -1 if that is not finite. Then, for each probe,
whether it holds NaN, +inf and -inf. Then, for each loss, its value and whether that is finite.
It is finite itself, or `jax_debug_infs` would raise for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from whynan._jax import internals
from whynan._jax.internals import ShapedArray, core, jax

_CLASSES = np.array([np.nan, np.inf, -np.inf], np.float32)


def _real_parts(value: Any) -> list[Any]:
    """In a type that every device computes with."""
    if not jax.dtypes.issubdtype(value.dtype, np.inexact):
        return []
    parts = [value.real, value.imag] if value.dtype.kind == "c" else [value]
    return [part.astype(np.float32) if part.dtype.itemsize < 4 else part for part in parts]


def _largest(value: Any) -> Any:
    jnp = jax.numpy
    largest = jnp.float32(0)
    for part in _real_parts(value):
        # A maximum may drop NaN.
        own = jnp.max(jnp.where(jnp.isnan(part), np.inf, jnp.abs(part)), initial=0)
        largest = jnp.maximum(largest, own.astype(np.float32))
    return jnp.where(largest == np.inf, -1, largest)


def _classes(value: Any) -> list[Any]:
    jnp = jax.numpy
    found = [jnp.bool_(False)] * len(_CLASSES)
    for part in _real_parts(value):
        tests = jnp.isnan(part), part == np.inf, part == -np.inf
        found = [before | test.any() for before, test in zip(found, tests, strict=True)]
    return [flag.astype(np.float32) for flag in found]


def _loss(value: Any) -> list[Any]:
    number = jax.numpy.asarray(value, np.float32)
    is_finite = jax.numpy.isfinite(number)
    return [jax.numpy.where(is_finite, number, 0), is_finite.astype(np.float32)]


def _summarize(*values: Any, outputs: int, probes: int) -> Any:
    entries = [
        *map(_largest, values[:outputs]),
        *(flag for value in values[outputs : outputs + probes] for flag in _classes(value)),
        *(entry for value in values[outputs + probes :] for entry in _loss(value)),
    ]
    return jax.numpy.stack(entries) if entries else jax.numpy.zeros(0, np.float32)


def _type_of(*values: Any, outputs: int, probes: int) -> Any:
    losses = len(values) - outputs - probes
    return ShapedArray((outputs + len(_CLASSES) * probes + 2 * losses,), np.dtype(np.float32))


_summary_p = internals.define_primitive("whynan_summary", _summarize, _type_of)


def summary_equation(outputs: Sequence[Any], probes: Sequence[Any], losses: Sequence[Any]) -> Any:
    operands, counts = [*outputs, *probes, *losses], {"outputs": len(outputs), "probes": len(probes)}
    return internals.equation(_summary_p, operands, [core.Var(_type_of(*operands, **counts))], **counts)


def split_losses(summary: Any, count: int) -> tuple[Any, list[float]]:
    """The rest of it, and the losses."""
    first = len(summary) - 2 * count
    pairs = summary[first:].reshape(-1, 2).tolist()
    return summary[:first], [loss if is_finite else np.nan for loss, is_finite in pairs]


def largest_if_finite(summary: Any, outputs: int) -> list[float] | None:
    is_finite = (summary[:outputs] >= 0).all() and not summary[outputs:].any()
    return summary[:outputs].tolist() if is_finite else None


def probe_stand_ins(summary: Any, outputs: int) -> list[Any]:
    """For each probe, a small array with the same classes of non-finite values."""
    return list(np.where(summary[outputs:].reshape(-1, len(_CLASSES)) != 0, _CLASSES, np.float32(0)))
