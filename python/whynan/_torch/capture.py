"""What the native adapter and the Python mode have in common."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch

from whynan import _core
from whynan._torch.frames import TorchFrames
from whynan._torch.graph_stacks import GraphStacks

frames = TorchFrames()
stacks = GraphStacks(frames)
OUR_KEY: Any = torch._C._parse_dispatch_key("DeferredInit")  # kKey in watched_call.h
_CPU: Any = torch._C._parse_dispatch_key("CPU")
_CUDA: Any = torch._C._parse_dispatch_key("CUDA")
# The dispatch keys of tensors whose values are elsewhere, or nowhere.
_NOT_DENSE: list[Any] = [
    torch._C._parse_dispatch_key(name)
    for name in (
        "Python",
        "NestedTensor",
        "ZeroTensor",
        "FuncTorchBatched",
        "FuncTorchGradWrapper",
        "Functionalize",
    )
]
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class Place(NamedTuple):
    """Where the program stood. See WhynanCall."""

    stack: int
    running_node: int


class Capture(Protocol):
    def watching(self) -> AbstractContextManager[None]: ...
    def paused(self) -> AbstractContextManager[object]: ...
    def watching_callback(self) -> AbstractContextManager[object]: ...
    def update_thread(self) -> None:
        """Has the calling thread watched if `watching` is open on any thread."""

    def is_watching(self) -> bool:
        """Whether an op that the calling thread ran now would be seen."""

    def run_own_op(self, op: Any, *args: Any, place: Place | None = None) -> None:
        """While torch's dispatch modes are off. `place` needs a function in `call_before_ops`."""

    def call_before_ops(self, function: Callable[[], None] | None) -> None:
        """On every thread, until it is called with None. The caller keeps `function` alive."""

    def judge_rounding(self, tensor: object, op: str) -> None:
        """The program reads the tensor's values."""

    def running_node(self) -> int: ...

    def storage_address(self, tensor: torch.Tensor) -> int: ...


@cache
def dtype_of(dtype: torch.dtype) -> int:
    return _core.dtype_named(str(dtype).removeprefix("torch."))


def is_readable(tensor: torch.Tensor) -> bool:
    has = torch._C._dispatch_keys(tensor).has
    return (
        (has(_CPU) or has(_CUDA))
        and not any(map(has, _NOT_DENSE))
        and dtype_of(tensor.dtype) != 0
        and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)
    )


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """The dense tensor that holds the values of a sparse or nested one. Any other is given back."""
    if tensor.layout == torch.sparse_coo:
        return tensor.detach()._values()
    return tensor.detach().values() if tensor.layout in _COMPRESSED or tensor.is_nested else tensor


def plain_parts(value: object) -> list[torch.Tensor]:
    """The tensor itself, or the dense ones that hold its values, such as a DTensor's local shard."""
    if not isinstance(value, torch.Tensor):
        return []
    if hasattr(value, "__tensor_flatten__"):
        return [part for name in value.__tensor_flatten__()[0] for part in plain_parts(getattr(value, name))]
    if value.is_nested:
        return list(value.detach().unbind())  # a view need not cover its buffer
    if value.layout == torch.strided:
        return [value]
    return [value.detach().to_dense() if value.is_mkldnn else stored_values(value)]


def device_of(tensor: torch.Tensor) -> int:
    return 1 + tensor.get_device() if tensor.is_cuda else _core.host_device()


def operand_of(capture: Capture, tensor: torch.Tensor, flags: int = 0) -> _core.Operand:
    if tensor.requires_grad:
        flags |= _core.DIFFERENTIABLE | (_core.WEIGHT if not tensor._is_view() and tensor.is_leaf else 0)
    return _core.Operand.tensor(
        capture.storage_address(tensor),
        torch._C.TensorBase.data_ptr(tensor),  # which has no hook
        int(tensor.storage_offset()),
        tensor.untyped_storage().nbytes(),
        dtype_of(tensor.dtype),
        flags,
        device_of(tensor),
        tensor.shape,
        () if tensor.is_contiguous() else tensor.stride(),
    )
