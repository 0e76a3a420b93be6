"""Labels the tensors of a batch with their names and dataset indices, for record/repro/batch_labels.h."""

from __future__ import annotations

import inspect
import numbers
import weakref
from collections import UserDict
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.data import dataloader

from whynan import _core
from whynan._patches import Patches, as_whynan, never_throw
from whynan._torch.capture import frames, is_readable

_MAX_ITEMS = 32  # of one container
_MAX_DEPTH = 3

Named = Sequence[tuple[str, torch.Tensor]]


class _Labelled(NamedTuple):
    tensor: weakref.ref[torch.Tensor]
    name: str


class Batches:
    def __init__(self) -> None:
        self._labelled: dict[int, _Labelled] = {}  # by the address of the values
        # What each iterator has asked for and not yet given out, by the number of the request.
        self._asked: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        iterator = dataloader._BaseDataLoaderIter
        patches.replace(iterator, "_next_index", lambda original: _followed(original, self._note_request))
        patches.replace(iterator, "__next__", lambda original: _followed(original, self._note_batch))
        hook = never_throw(self._name_arguments)
        frames.call_hooks.append(hook)
        patches.callback(frames.call_hooks.remove, hook)
        patches.callback(self._forget_all)

    def _note_request(self, iterator: Any, indices: Any) -> None:
        number = getattr(iterator, "_send_idx", 0)
        # Workers that answer out of order leave no sign of which request a batch is for.
        if type(indices) is list and getattr(iterator, "_in_order", True) and iterator._auto_collation:
            self._asked.setdefault(iterator, {})[number] = indices[:]

    def _note_batch(self, iterator: Any, batch: Any) -> None:
        indices = self._asked.get(iterator, {}).pop(getattr(iterator, "_rcvd_idx", 1) - 1, [])
        are_numbers = all(type(index) is int or isinstance(index, numbers.Integral) for index in indices)
        is_indexed = are_numbers and all(abs(index) < 1 << 63 for index in indices)
        self._label(list(_tensors_in("", batch)), [int(index) for index in indices] if is_indexed else [])

    def _name_arguments(self, calls: list[FrameType]) -> None:
        """`calls` are those of modules, outermost first. A wrapper may have no names for its arguments."""
        for call in calls:
            given = call.f_locals
            forward: Any = getattr(type(given["self"]), "forward", None)
            code = getattr(inspect.unwrap(forward), "__code__", None)
            names = code.co_varnames[1 : code.co_argcount] if code else ()
            arguments = [*zip(names, given["args"], strict=False), *given["kwargs"].items()]
            if arguments:
                found = (named for name, value in arguments for named in _tensors_in(name, value))
                return self._label([named for named in found if not self._has_name(named[1])], [])
        return None

    def _has_name(self, tensor: torch.Tensor) -> bool:
        known = self._labelled.get(_address(tensor))
        return known is not None and known.name != "" and known.tensor() is tensor

    def _label(self, tensors: Named, indices: list[int]) -> None:
        addresses = [_address(tensor) for _, tensor in tensors]
        for address, (name, tensor) in zip(addresses, tensors, strict=True):
            forget = as_whynan(lambda _, address=address: self._forget(address))
            self._labelled[address] = _Labelled(weakref.ref(tensor, forget), name)
        with torch._C.DisableTorchFunction():
            sizes = [tensor.numel() for _, tensor in tensors]
        _core.label_batch(addresses, [name for name, _ in tensors], sizes, indices)

    def _forget(self, address: int) -> None:
        self._labelled.pop(address, None)
        _core.unlabel(address)

    def _forget_all(self) -> None:
        for address in list(self._labelled):
            self._forget(address)


def _followed(original: Any, hook: Any) -> Any:
    safe_hook = never_throw(hook)

    def method(iterator: Any) -> Any:
        result = original(iterator)
        safe_hook(iterator, result)
        return result

    return method


def _address(tensor: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.data_ptr(tensor)  # which has no hook


def _tensors_in(name: Any, value: Any, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """A tensor is named after its key, if it has one. No code of the program's is run."""
    if type(value) is torch.Tensor:
        with torch._C.DisableTorchFunction():
            is_data = value.is_cpu and not value.requires_grad and value.layout == torch.strided
            is_data = is_data and is_readable(value) and value.numel() > 0
        if is_data:
            is_name = type(name) is str and name.isidentifier() and not name.startswith(("tensor_", "__"))
            yield name if is_name else "", value
        return
    kind = type(value)
    items: list[tuple[Any, Any]] = []
    if issubclass(kind, UserDict):
        yield from _tensors_in(name, vars(value).get("data"), depth)
    elif issubclass(kind, dict):
        items = list(dict.items(value))
    elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
        items = list(zip(kind._fields, tuple.__iter__(value), strict=False))
    elif kind in (tuple, list):
        items = [(f"{name}_{at}" if name else "", item) for at, item in enumerate(value[:_MAX_ITEMS])]
    for key, item in items[:_MAX_ITEMS] if depth < _MAX_DEPTH else ():
        yield from _tensors_in(key, item, depth + 1)
