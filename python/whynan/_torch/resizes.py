"""Reports the memory that a growing `resize_` adds, since no op is seen to allocate it."""

from __future__ import annotations

from typing import Any

import torch

from whynan import _core
from whynan._core import recorder
from whynan._patches import Patches, never_throw
from whynan._torch.capture import Capture, device_of, is_readable, operand_of, stacks
from whynan._torch.kernels.own_ops import Unseen


def watch_resizes(patches: Patches, capture: Capture) -> None:
    @never_throw
    def note_size(tensor: Any, sizes: list[int]) -> None:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not capture.is_watching():
            return
        with Unseen():
            if tensor.is_cpu and tensor.is_floating_point() and is_readable(tensor) and not device_of(tensor):
                capture.storage_address(tensor)  # so that its record outlasts the move
                sizes.append(tensor.untyped_storage().nbytes() // tensor.element_size())

    @never_throw
    def note_growth(tensor: torch.Tensor, old_size: int) -> None:
        with Unseen():
            added = tensor.untyped_storage().nbytes() // tensor.element_size() - old_size
            if added <= 0:
                return
            tail = operand_of(capture, tensor.as_strided((added,), (1,), old_size))
        op = _core.define_op("resize", False, like="empty")
        _core.Call(op, stacks.current(), [], 0, 0, 0, False).after([tail], None)

    def watched(original: Any) -> Any:
        def resize(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
            sizes: list[int] = []
            if not torch.compiler.is_dynamo_compiling() and not recorder.defers():
                note_size(tensor, sizes)
            result = original(tensor, *args, **kwargs)
            for old_size in sizes:
                note_growth(tensor, old_size)
            return result

        return resize

    for name in "resize_", "resize_as_":
        patches.replace(torch.Tensor, name, watched)
