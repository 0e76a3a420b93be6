"""Tells lineage/loaded_tensors.h the file and the key of each tensor that is loaded."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from whynan import _core
from whynan._patches import never_throw
from whynan._stacks import printable
from whynan._torch.capture import Capture, is_readable, operand_of

if TYPE_CHECKING:
    from whynan._session import Session

_MAX_ITEMS = 1 << 17  # that are looked at in one file
_MAX_DEPTH = 8


class Checkpoints:
    def __init__(self, session: Session, capture: Capture) -> None:
        self._session = session
        self._capture = capture
        # By id, since these take no weak references. A new one replaces the one that had its address.
        self._files: dict[int, str] = {}
        self._slices: dict[int, tuple[str, str]] = {}
        self._slice_kinds: set[type] = set()

    def install(self) -> None:
        self._follow(torch, "load", self._note_load)
        self._session.on_import("safetensors", self._watch_safetensors)

    def _follow(self, owner: Any, name: str, hook: Callable[..., None]) -> None:
        """`hook` gets the result, and then the arguments."""
        safe_hook = never_throw(hook)

        def make(original: Any) -> Any:
            def followed(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                safe_hook(result, *args, **kwargs)
                return result

            return followed

        # A C class may be closed to change, and then its entries go unnamed.
        with contextlib.suppress(AttributeError, TypeError):
            self._session.patches.replace(owner, name, make)

    def _note_load(self, loaded: Any, f: Any = None, *_: Any, **__: Any) -> None:
        self._name_all(_path_of(f), loaded)

    def _watch_safetensors(self) -> None:
        reader = getattr(sys.modules["safetensors"], "safe_open", None)

        @never_throw
        def note_file(opened: Any, filename: Any = None, *_: Any, **__: Any) -> None:
            self._files[id(opened)] = _path_of(filename)

        # Its own is `object`'s, which does nothing.
        if reader is not None and reader.__init__ is object.__init__:
            with contextlib.suppress(TypeError):
                self._session.patches.replace(
                    reader, "__init__", lambda _: lambda *a, **k: note_file(*a, **k)
                )
        self._follow(reader, "get_tensor", self._note_tensor)
        self._follow(reader, "get_tensors", self._note_tensors)
        self._follow(reader, "get_slice", self._note_slice)

    def _note_tensor(self, tensor: Any, opened: Any, name: str) -> None:
        self._name(self._files.get(id(opened), ""), name, tensor)

    def _note_tensors(self, tensors: Any, opened: Any, *_: Any, **__: Any) -> None:
        self._name_all(self._files.get(id(opened), ""), tensors)

    def _note_slice(self, part: Any, opened: Any, name: str) -> None:
        self._slices[id(part)] = self._files.get(id(opened), ""), name
        if type(part) not in self._slice_kinds:  # no module exports it
            self._slice_kinds.add(type(part))
            self._follow(type(part), "__getitem__", self._note_sliced)

    def _note_sliced(self, tensor: Any, part: Any, *_: Any) -> None:
        self._name(*self._slices.get(id(part), ("", "")), tensor)

    def _name_all(self, file: str, loaded: Any) -> None:
        """With the keys that `whynan scan` gives."""
        waiting: list[tuple[tuple[str, ...], Any]] = [((), loaded)]
        for _ in range(_MAX_ITEMS):
            if not waiting:
                break
            path, value = waiting.pop()
            self._name(file, ".".join(path), value)
            if len(path) < _MAX_DEPTH:
                waiting += [((*path, str(key)), item) for key, item in _items_of(value)]

    def _name(self, file: str, key: str, tensor: Any) -> None:
        if not file or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return
        with torch._C.DisableTorchFunction():
            is_plain = tensor.is_cpu and tensor.layout == torch.strided and is_readable(tensor)
            if is_plain and (tensor.is_floating_point() or tensor.is_complex()):
                _core.name_loaded(operand_of(self._capture, tensor), file, printable(key))


def _items_of(value: Any) -> list[tuple[str | int, Any]]:
    """No code of the program's is run."""
    if issubclass(type(value), dict):
        return [(key, item) for key, item in dict.items(value) if type(key) in (str, int)][:_MAX_ITEMS]
    if issubclass(type(value), torch.nn.Module):
        kinds = "_parameters", "_buffers", "_modules"
        return [item for kind in kinds for item in _items_of(vars(value).get(kind))]
    return list(enumerate(value[:_MAX_ITEMS])) if type(value) in (list, tuple) else []


def _path_of(file: Any) -> str:
    if isinstance(file, io.IOBase):
        file = getattr(file, "name", None) or getattr(file, "path", None)
    return printable(os.fsdecode(file)) if isinstance(file, str | bytes | os.PathLike) else ""
