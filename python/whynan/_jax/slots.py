"""The values of a replay."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from whynan._core import Value
from whynan._jax.devices import record_of, uses_reductions
from whynan._jax.internals import concrete, jax, own_work
from whynan._values import value_of


@dataclass(eq=False)
class Slot:
    array: Any
    value: Value
    is_literal: bool = False
    is_filler: bool = False
    is_weight: bool = False
    is_differentiated: bool = False
    is_from_model: bool = False  # computed by the function that is differentiated
    is_state: bool = False  # not finite, and the model's own result in the call before
    scale: float = 0  # for a product of a loss and a plain number, that number
    rows: dict[int, Slot] = field(default_factory=dict)  # the non-finite ones, if a loop stacked it

    @cached_property
    def is_finite(self) -> bool:
        return self.value.is_finite()


def slot_of(array: Any, home: int = 0) -> Slot:
    """With no `home`, only this slot knows what becomes of it."""
    array = np.asarray(array, order="C")
    value = value_of(array)
    value.home = home
    return Slot(array, value)


def literal_slot(array: Any) -> Slot:
    if array.ndim or not jax.dtypes.issubdtype(array.dtype, np.floating):
        return slot_of(array)
    return Slot(array, Value(float(array)), is_literal=True)


def filler_slot(array: Any) -> Slot:
    """The NaN that a reduction of JAX's returns in place of a result. To the recorder, it is only a shape."""
    return Slot(array, slot_of(np.zeros_like(array)).value, is_filler=True)


def on_host(array: Any) -> Any:
    with own_work():
        return np.asarray(_without_keys(array), order="C")


def host_copy(array: Any) -> Any:
    """Within `own_work`. Unlike a view, it does not keep the array from being donated or freed."""
    return np.array(_without_keys(array), order="C")


def _without_keys(array: Any) -> Any:
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def held_slot(array: Any) -> Slot:
    """For an array of the program's. It may share that array's memory, so it must not be kept."""
    array = concrete(array)
    held = on_host(array)
    if isinstance(array, jax.Array) and uses_reductions():
        record = record_of(array)
        slot = slot_of(held, record.home)
        record.may_have_origins |= not slot.is_finite
        return slot
    return slot_of(held, held.ctypes.data)
