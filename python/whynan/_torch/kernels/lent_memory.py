"""Remembers which tensors the program has taken the address of, without keeping them alive."""

from __future__ import annotations

import ctypes
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

_MAX_LOANS = 4096
# An address inside a tensor is looked for only in the latest few.
_MAX_SEARCHED = 32
_LEAST_ADDRESS = 1 << 20
_MAX_TABLE_BYTES = 1 << 15
_WORD = ctypes.sizeof(ctypes.c_void_p)
_BY_REFERENCE: Any = type(ctypes.byref(ctypes.c_int()))
_DATA = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int64, ctypes._Pointer, ctypes.Array, ctypes.Structure
_address_of = torch._C.StorageBase.data_ptr  # type: ignore[attr-defined]  # it has no hook


class Loan(NamedTuple):
    """Often the tensor itself is gone at once, as in `weight.data.data_ptr()`."""

    storage: weakref.ref[torch.UntypedStorage]
    start: int
    size: int
    dtype: torch.dtype
    layout: tuple[Any, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> Loan:
        storage = tensor.untyped_storage()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return Loan(weakref.ref(storage), _address_of(storage), storage.nbytes(), tensor.dtype, layout)

    def is_current(self) -> bool:
        storage = self.storage()
        return storage is not None and (_address_of(storage), storage.nbytes()) == (self.start, self.size)

    def tensor(self) -> torch.Tensor | None:
        storage = self.storage()
        if storage is None or not self.is_current():
            return None
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.layout)


class LentMemory:
    def __init__(self) -> None:
        self._loans: dict[int, Loan] = {}  # by address, the latest last
        self._lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self._loans)

    def add(self, loan: Loan, address: int) -> bool:
        """False if the address was known."""
        with self._lock:
            is_new = self._loans.pop(address, None) is None
            self._loans[address] = loan
            if len(self._loans) > 2 * _MAX_LOANS:
                current = [entry for entry in self._loans.items() if entry[1].is_current()]
                self._loans = dict(current[-_MAX_LOANS:])
        return is_new

    def loans(self) -> list[Loan]:
        with self._lock:
            return list(self._loans.values())

    def loans_at(self, arguments: Iterable[Any]) -> list[Loan]:
        """Those whose addresses are among the arguments of a call."""
        addresses = (word for value in arguments for word in _words_in(value) if word >= _LEAST_ADDRESS)
        with self._lock:
            return list(filter(None, map(self._loan_at, addresses)))

    def _loan_at(self, address: int) -> Loan | None:
        if (loan := self._loans.get(address)) and loan.is_current():
            return loan
        latest = itertools.islice(reversed(self._loans.values()), _MAX_SEARCHED)
        return next((one for one in latest if 0 <= address - one.start < one.size and one.is_current()), None)


def tensors_of(loans: Iterable[Loan]) -> list[torch.Tensor]:
    """For use while `Unseen`."""
    return [tensor for loan in loans if (tensor := loan.tensor()) is not None]


def _words_in(value: Any) -> Iterator[int]:
    if type(value) is _BY_REFERENCE:
        value = value._obj
    if type(value) is int:
        yield value
    elif isinstance(value, _DATA) and (size := ctypes.sizeof(value)) <= _MAX_TABLE_BYTES:
        yield from (ctypes.c_size_t * (size // _WORD)).from_buffer_copy(value)
