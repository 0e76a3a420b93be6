"""NumPy arrays as the recorder's values, for the runtimes whose tensors never change."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from whynan import _core
from whynan._core import Value

Rerun = Callable[[list[int], int, int, int], bool]


@cache
def code_of(dtype: np.dtype[Any]) -> int:
    return _core.dtype_named(dtype.name) if dtype.isnative else 0


def value_of(array: np.ndarray[Any, Any]) -> Value:
    """It keeps the array alive. One of a type that whynan cannot read, such as text, is an empty value."""
    code = code_of(array.dtype)
    return Value(np.asarray(array if code else np.empty(0, bool), order="C"), code or code_of(np.dtype(bool)))


def rerun_by(shapes: Sequence[Sequence[int]], run: Callable[[list[Any]], Sequence[Any]]) -> Rerun:
    """`run` redoes the op. It gets a float64 stand-in for each input of floats, and None for the others."""

    def at(address: int, shape: Sequence[int]) -> np.ndarray[Any, Any]:
        memory = (ctypes.c_double * int(np.prod(shape))).from_address(address)
        return np.ctypeslib.as_array(memory).reshape(shape)

    def rerun(addresses: list[int], output: int, result: int, count: int) -> bool:
        stand_ins = [at(a, shape).copy() if a else None for a, shape in zip(addresses, shapes, strict=True)]
        try:
            at(result, [count])[:] = np.asarray(run(stand_ins)[output], np.float64).reshape(count)
        except Exception:  # many ops have no float64 form
            return False
        return True

    return rerun
