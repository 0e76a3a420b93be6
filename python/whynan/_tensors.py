"""Between Python's arrays and the tensors of TensorFlow's formats."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import numpy as np

from whynan import _core
from whynan._health import borrow, is_torch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Uninitialized:
    """A tensor that has a type and a shape but no values yet, as a variable has before its initialiser runs."""

    dtype: str
    shape: tuple[int, ...] = ()


def checked(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Turns an argument that the native code cannot take into the ValueError that the API promises."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            reason = str(error).partition(". The following")[0]
            raise ValueError(f"{function.__name__} was given a bad argument: {reason}") from error

    return call


def as_array(x: Any) -> Any:
    if isinstance(x, str | bytes):
        return np.array(x, object)
    if isinstance(x, list | tuple | int | float):
        array = np.asarray(x)
        # NumPy's own string types would drop trailing NULs.
        return np.array(x, object) if array.dtype.kind in "SU" else array
    if is_torch(x):
        return x.resolve_conj().resolve_neg()
    return x.numpy() if getattr(getattr(x, "dtype", None), "name", "") == "string" else x


def as_strings(x: Any) -> tuple[tuple[int, ...], list[Any]]:
    array = np.asarray(x if isinstance(x, list) else as_array(x), object)
    return array.shape, array.ravel().tolist()


def to_tensor(x: Any) -> _core.Tensor:
    if isinstance(x, Uninitialized):
        if min(x.shape, default=0) < 0:
            raise ValueError(f"{x.shape} is not a shape")
        return _core.Tensor.uninitialized(x.dtype, x.shape)
    x = as_array(x)
    if isinstance(x, bytes) or getattr(getattr(x, "dtype", None), "kind", "f") in "SUOT":
        return _core.Tensor.of_strings(*as_strings(x))
    return _core.Tensor.borrow(*borrow(x))


def to_array(tensor: _core.Tensor) -> Any:
    """A copy. None for a tensor of no type that Python has, such as a resource."""
    name = tensor.dtype
    if name == "unknown":
        return None
    if not tensor.initialized:
        return Uninitialized(name, tuple(tensor.shape))
    if name == "string":
        return np.array(tensor.strings(), object).reshape(tensor.shape)
    if name.startswith(("bfloat", "float8")):
        importlib.import_module("ml_dtypes")  # which teaches NumPy these names
    return np.frombuffer(tensor.numbers(), name).reshape(tensor.shape)
