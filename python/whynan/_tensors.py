"""Between Python's arrays and the tensors of TensorFlow's formats."""

from __future__ import annotations

import functools
import importlib
import operator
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
    """A tensor that has a type and a shape but no values yet, like a variable before its initialiser."""

    dtype: Any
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
        array = np.asarray(_detached(x))
        # NumPy's own string types would drop trailing NULs.
        return np.array(x, object) if array.dtype.kind in "SU" else array
    if is_torch(x):
        return x.resolve_conj().resolve_neg()
    # TensorFlow's tensors and variables share their memory with NumPy, where they can.
    return (
        np.asarray(x.numpy(), x.dtype.as_numpy_dtype)
        if hasattr(getattr(x, "dtype", None), "as_numpy_dtype")
        else x
    )


def _detached(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [_detached(item) for item in x]
    return x.detach() if is_torch(x) else x


def dtype_name(dtype: Any) -> str:
    name = getattr(dtype, "name", dtype)
    return name if isinstance(name, str) else np.dtype(name).name


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value.numpy() if hasattr(value, "numpy") else value)
    except TypeError:
        raise ValueError(f"{name} must be an integer, not {value!r:.80}") from None


def as_strings(x: Any) -> tuple[tuple[int, ...], list[Any]]:
    array = np.asarray(x if isinstance(x, list) else as_array(x), object)
    return array.shape, array.ravel().tolist()


def to_tensor(x: Any) -> _core.Tensor:
    if isinstance(x, Uninitialized):
        if min(x.shape, default=0) < 0:
            raise ValueError(f"{x.shape} is not a shape")
        return _core.Tensor.uninitialized(dtype_name(x.dtype), x.shape)
    x = as_array(x)
    if getattr(getattr(x, "dtype", None), "kind", "f") in "SUOT":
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
