"""Whether calls are checked by reductions on their device, and what is known of each array."""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from dataclasses import dataclass, field
from typing import Any

from whynan._core import ShadowValue
from whynan._jax.internals import jax


@functools.cache
def uses_reductions() -> bool:
    """This starts JAX's backends, so it is only asked once the program needs them. Tests set the variable."""
    return "WHYNAN_JAX_REDUCTIONS" in os.environ or jax.default_backend() != "cpu"


# Asking for a device's address may wait for the array. These never repeat, and lie below any real one.
_homes = itertools.count(16, 16)


@dataclass(slots=True)
class Record:
    array: weakref.ref[Any] | None = None
    home: int = field(default_factory=_homes.__next__)
    call: int = 0  # the number of the one that gave it, if any
    may_have_origins: bool = False
    shadow: ShadowValue | None = None


_records: dict[int, Record] = {}


def forget_shadows() -> None:
    for record in _records.copy().values():
        record.shadow = None


def record_of(array: Any) -> Record:
    key = id(array)
    # The callback is C code, which no debugger of the program's meets.
    return _records.get(key) or _records.setdefault(
        key, Record(weakref.ref(array, functools.partial(_records.pop, key)))
    )
