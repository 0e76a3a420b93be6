"""What one call of a region was given, kept until it can no longer be replayed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from whynan._core import recorder
from whynan._torch.capture import Capture, is_readable
from whynan._torch.compiled.graphs import version_of

# For each call, of the inputs that it overwrites. More would slow down a compiled optimizer or a cache.
_MAX_BYTES_COPIED = 16 << 20


def can_stand_in_for(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return is_readable(value)
    return value is None or isinstance(value, int | float | str)


def generators(gpu: int | None) -> list[torch.Generator]:
    return [torch.default_generator, *([] if gpu is None else [torch.cuda.default_generators[gpu]])]


def random_state(gpu: int | None) -> list[torch.Tensor]:
    return [generator.get_state() for generator in generators(gpu)]


class Inputs:
    def __init__(self, capture: Capture, args: Sequence[Any], draws: bool) -> None:
        self._capture = capture
        self.values = list(args)
        self.versions = [version_of(value) for value in args]
        self.needs_gradient = [isinstance(value, torch.Tensor) and value.requires_grad for value in args]
        self.gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
        is_capturing = self.gpu is not None and torch.cuda.is_current_stream_capturing()
        self.can_replay = all(map(can_stand_in_for, args)) and not is_capturing
        self.grad_mode = torch.is_grad_enabled()
        self.autocast = {
            kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in ("cpu", "cuda")
        }
        self.lost: set[int] = set()  # overwritten, with no copy
        self.random_state = None
        if draws and self.can_replay:
            with capture.paused():
                self.random_state = random_state(self.gpu)
        self._copies: dict[int, torch.Tensor] = {}

    def copy(self, written: set[int], doubtful: Iterable[int], is_shadowed: bool) -> None:
        """Before the call, as many as there is room for."""
        indices = written.union(doubtful) if self.can_replay else ()
        tensors = [
            (index, value) for index in indices if isinstance(value := self.values[index], torch.Tensor)
        ]
        copies, room = self._copies, _MAX_BYTES_COPIED
        for index, tensor in sorted(tensors, key=lambda item: (item[0] not in written, item[1].nbytes)):
            if (room := room - tensor.nbytes) < 0:
                break
            if recorder.may_hold_non_finite() or (is_shadowed and index in written):
                copies[index] = tensor.detach().clone()  # in sight, so with its origins and its shadow
            else:
                with self._capture.paused():
                    copies[index] = tensor.detach().clone()

    def changed(self) -> set[int]:
        return {index for index, value in enumerate(self.values) if version_of(value) != self.versions[index]}

    def note_written(self, indices: set[int]) -> None:
        """After the call, puts the copies in the place of what it has overwritten."""
        self.lost = indices - self._copies.keys()
        for index in indices - self.lost:
            self.values[index] = self._copies[index]
        for index in indices:
            self.versions[index] = version_of(self.values[index])
        self._copies = {}

    def keep_for_backward(self) -> None:
        """The region's own node will hold these, so they must not hold it in turn."""
        if not self.can_replay:
            self.values = []
        self.values = [
            value.detach() if isinstance(value, torch.Tensor) and not value.is_leaf else value
            for value in self.values
        ]

    def stand_ins(self) -> list[Any]:
        """Copies, since a graph may write any of its inputs."""
        return [self._stand_in(index, value) for index, value in enumerate(self.values)]

    def _stand_in(self, index: int, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        value = value.detach()
        if index in self.lost and value.is_floating_point():
            with self._capture.paused():
                value = value.nan_to_num(1, 1, 1)  # or the call's result would pass for its input
        return value.clone().requires_grad_(self.needs_gradient[index])
