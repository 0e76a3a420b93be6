"""Ops of whynan's own, by which a kernel's launch or a foreign call reaches the adapter as any other op does.

There is one for each kernel or function, named for it. schema.py says what their arguments mean.
"""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from whynan._torch.capture import OUR_KEY
from whynan._torch.schema import OPAQUE

# The program's modes, autograd and autocast are all among these.
_ABOVE_KERNELS = torch._C._dispatch_keyset_full() - torch._C._dispatch_keyset_full_after(
    torch._C.DispatchKey.Python
)
_ALL_BUT_OURS = _ABOVE_KERNELS.remove(OUR_KEY)
# A kernel may go beyond the tensor that it was given. A storage up to either size is taken whole.
_SMALL_BYTES, _TIMES_THE_TENSOR = 16 << 20, 4

_defining = threading.Lock()


class Unseen:
    """Inside, the program sees no op. Nor does whynan, unless `is_watched`."""

    def __init__(self, is_watched: bool = False) -> None:
        self._guards: tuple[Any, ...] = (
            torch._C._ExcludeDispatchKeyGuard(_ALL_BUT_OURS if is_watched else _ABOVE_KERNELS),
            torch._C.DisableTorchFunction(),
        )

    def __enter__(self) -> None:
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        for guard in self._guards:
            guard.__exit__(None, None, None)


@cache
def _library() -> Any:
    library = torch.library.Library("whynan", "FRAGMENT")  # type: ignore[no-untyped-call]
    # torch would remove the ops as Python exits, before the last replay.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        if (finalizer.peek() or [None])[0] is library:
            finalizer.atexit = False
    return library


@cache
def _define(name: str, is_opaque: bool, arguments: str, kernel: Callable[..., None]) -> Any:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    overload = OPAQUE if is_opaque else "plain"
    with _defining:
        if not hasattr(getattr(torch.ops.whynan, name, None), overload):
            _library().define(f"{name}.{overload}({arguments}) -> ()")
            _library().impl(f"{name}.{overload}", kernel, "CompositeExplicitAutograd")
    return getattr(getattr(torch.ops.whynan, name), overload)


def launch_op(name: str, is_opaque: bool, kernel: Callable[..., None]) -> Any:
    """It may be called again, on other tensors. `number` is an argument that is not finite, if any is."""
    arguments = "int launch, Tensor[] reads, Tensor(a!)[] updates, Tensor(b!)[] outs, float? number"
    return _define(f"triton_{name}", is_opaque, arguments, kernel)


def _do_nothing(*_: object) -> None:
    pass


def call_op(name: str) -> Any:
    """It tells of a call that has ended, and that may have read or written each of `tensors`."""
    return _define(f"external_{name}", True, "Tensor[] reads, Tensor(a!)[] tensors", _do_nothing)


class Operands:
    """The memory that some tensors lead to, each part once. For use while `Unseen`."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._places: dict[tuple[Any, ...], int] = {}

    def add(self, tensor: torch.Tensor) -> int:
        """Gives its place in `tensors`."""
        storage, used = tensor.untyped_storage(), tensor.nbytes
        size = storage.nbytes()
        is_whole = size <= max(_SMALL_BYTES, _TIMES_THE_TENSOR * used)
        part = None if is_whole else (tensor.storage_offset(), tensor.shape, tensor.stride())
        place = self._places.setdefault((storage._cdata, tensor.dtype, part), len(self.tensors))
        if place == len(self.tensors):
            if is_whole and (used != size or 0 in tensor.stride()):
                tensor = tensor.as_strided((size // tensor.element_size(),), (1,), 0)
            self.tensors.append(tensor)
        return place
