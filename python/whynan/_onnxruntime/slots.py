"""What flows between nodes: a tensor, a sequence or a map, in the form that the runtime takes it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from whynan import _core
from whynan._core import Value
from whynan._shadow import Traced
from whynan._values import value_of

_ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}
_NUMPY_NAMES = "float64 float32 float16 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool object"
NUMPY_TYPES = {f"tensor({_ONNX_NAMES.get(name, name)})": np.dtype(name) for name in _NUMPY_NAMES.split()}
# NumPy lacks these, so they stay OrtValues and are read by their bits.
NARROW_FLOATS = {
    "tensor(bfloat16)": ("bfloat16", ctypes.c_uint16),
    "tensor(float8e4m3fn)": ("float8_e4m3fn", ctypes.c_uint8),
    "tensor(float8e4m3fnuz)": ("float8_e4m3fnuz", ctypes.c_uint8),
    "tensor(float8e5m2)": ("float8_e5m2", ctypes.c_uint8),
    "tensor(float8e5m2fnuz)": ("float8_e5m2fnuz", ctypes.c_uint8),
}


class UnreadableError(Exception):
    """A value is in a place or a form that cannot be read from here."""


class Slot:
    """`type` is spelled as the runtime does. `values` are the tensors in `data`, for the recorder."""

    __slots__ = ("data", "is_stored", "traced", "type", "values")

    def __init__(self, data: Any, type: str) -> None:
        self.data = on_host(data)
        self.type = type
        self.is_stored = False
        self.traced: Traced | None = None
        self.values = values_in(self.data)

    def is_finite(self) -> bool:
        return all(value.is_finite() for value in self.values)

    def has_nan(self) -> bool:
        """What NumPy cannot look at is taken to, if it is not finite."""
        if self.is_finite():
            return False
        return not isinstance(self.data, np.ndarray) or bool(np.isnan(self.data).any())


Inputs = Sequence[Slot | None]  # None for an omitted one


def feed_slot(data: Any, type: str) -> Slot:
    """The runtime also takes nested lists for a tensor."""
    if isinstance(data, list | np.generic) and type in NUMPY_TYPES:
        data = np.asarray(data, NUMPY_TYPES[type])
    return Slot(data, type)


def on_host(data: Any) -> Any:
    """An OrtValue as an array, if NumPy has its type."""
    if not hasattr(data, "data_type") or data.data_type() not in NUMPY_TYPES:
        return data
    try:
        return data.numpy()  # from a GPU, a copy
    except Exception as error:
        raise UnreadableError(f"a tensor on the device {data.device_name()}") from error


def values_in(data: Any) -> list[Value]:
    if isinstance(data, np.ndarray):
        return [value_of(data)]
    if data is None:
        return []
    if isinstance(data, dict):
        return [value_of(np.array(list(data.values())))]
    if isinstance(data, list):
        if data and isinstance(data[0], dict):  # a classifier's probabilities, with a map for each row
            return [value_of(np.array([list(row.values()) for row in data]))]
        return [value for item in data for value in values_in(item)]
    type = data.data_type() if hasattr(data, "data_type") else data.__class__.__name__
    if not type.startswith("tensor("):
        raise UnreadableError(f"a value of the type {type}")
    if type not in NARROW_FLOATS or 0 in data.shape():
        return [value_of(np.empty(0, bool))]
    if data.device_name().lower() != "cpu":
        raise UnreadableError(f"a {type} on the device {data.device_name()}")
    name, bits = NARROW_FLOATS[type]
    memory = (bits * int(np.prod(data.shape()))).from_address(data.data_ptr())
    return [Value(np.array(memory).reshape(data.shape()), _core.dtype_named(name))]
