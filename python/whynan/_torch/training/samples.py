"""Copies the picked elements of parameters and gradients, out of the program's sight."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import optim

from whynan import _core
from whynan._core import SampledParameter, UpdateFamily, UpdateRule
from whynan._torch.capture import Capture, dtype_of

if TYPE_CHECKING:
    from whynan._torch.training.parameters import Parameters

# Each parameter, its part on this rank, and the number of its group.
Weights = list[tuple[torch.Tensor, torch.Tensor, int]]

ARRAYS = 6  # in a sample
_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
_PLAIN = torch.nn.Parameter, torch.Tensor
picks_of = cache(_core.picks_of)


@contextlib.contextmanager
def unseen(capture: Capture) -> Iterator[None]:
    with capture.paused(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def local_part(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor or its shard on this rank, if that holds plain floats."""
    part: torch.Tensor = tensor if type(tensor) in _PLAIN else getattr(tensor, "_local_tensor", tensor)
    if (
        type(part) not in _PLAIN
        or part.dtype not in _FLOATS
        or part.layout != torch.strided
        or part.is_nested
    ):
        return None
    # FSDP frees a weight's memory, and keeps the tensor.
    return (
        part if (part.is_cpu or part.is_cuda) and part.numel() and part.untyped_storage().nbytes() else None
    )


def number_in(capture: Capture, tensor: torch.Tensor) -> float:
    with unseen(capture):
        return float(torch._C.TensorBase.item(tensor))


def picked(tensor: torch.Tensor, parameters: int) -> torch.Tensor:
    count, stride = picks_of(tensor.numel(), parameters)
    if tensor.is_contiguous():
        return tensor.as_strided((count,), (stride,))
    return tensor.take(torch.arange(0, count * stride, stride, device=tensor.device))


def joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """On the device of the first, so that a GPU is not waited for yet."""
    device = parts[0].device
    return torch.cat([part if part.device == device else part.to(device) for part in parts])


def on_host(values: torch.Tensor) -> torch.Tensor:
    return values.cpu().double()


def address_of(values: torch.Tensor) -> int:
    return torch._C.TensorBase.data_ptr(values)


def rule_of(optimizer: optim.Optimizer, group: dict[str, Any]) -> UpdateRule:
    def number(value: Any) -> float:
        is_number = isinstance(value, float | int) or (isinstance(value, torch.Tensor) and value.numel() == 1)
        return float(value) if is_number else 0

    betas = group.get("betas")
    if isinstance(betas, tuple | list) and len(betas) >= 2:
        family, first, second = UpdateFamily.ADAPTIVE, number(betas[0]), number(betas[1])
    elif isinstance(optimizer, optim.RMSprop) and not (group["momentum"] or group["centered"]):
        family, first, second = UpdateFamily.ADAPTIVE, 0, number(group["alpha"])
    elif isinstance(optimizer, optim.SGD):
        family, first, second = UpdateFamily.MOMENTUM, number(group["momentum"]), 0
    else:
        family, first, second = UpdateFamily.OTHER, 0, 0
    settings = number(group.get("eps")), number(group.get("weight_decay"))
    is_plain = type(optimizer) in (optim.Adam, optim.AdamW, optim.SGD, optim.RMSprop)
    return UpdateRule(family, number(group.get("lr")), first, second, *settings, is_plain)


class Sample:
    """Of one step of one optimizer. See Sample in training/sample.h."""

    def __init__(self, optimizer: optim.Optimizer, capture: Capture) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._capture = capture
        self._before: torch.Tensor | None = None
        self._taken: torch.Tensor | None = None
        self._stale: torch.Tensor | None = None
        self._stepped: set[int] = set()
        self.parameters: list[SampledParameter] = []
        self.addresses: list[int] = []

    def _list(self) -> Weights:
        optimizer = self._optimizer()
        groups = enumerate(optimizer.param_groups if optimizer is not None else ())
        every = (
            (weight, local_part(weight), number) for number, group in groups for weight in group["params"]
        )
        return [(weight, part, number) for weight, part, number in every if part is not None]

    def _gradients(self, weights: Weights) -> torch.Tensor | None:
        gradients = [_gradient_of(weight, part) for weight, part, _ in weights]
        if all(gradient is None for gradient in gradients):
            return None
        parts = [
            picked(gradient, len(weights))
            if gradient is not None
            else part.new_zeros(picks_of(part.numel(), len(weights))[0])
            for gradient, (_, part, _) in zip(gradients, weights, strict=True)
        ]
        return joined(parts)

    def take_stale(self) -> None:
        with unseen(self._capture):
            self._stale = self._gradients(self._list())

    def take_gradients(self) -> None:
        with unseen(self._capture):
            self._taken = self._gradients(self._list())

    def forget_passes(self) -> None:
        self._taken = self._stale = None

    def take_before(self) -> None:
        with unseen(self._capture):
            weights = self._list()
            self._before = _values(weights)
            self._stepped = {id(weight) for weight, _, _ in weights if weight.grad is not None}

    def finish(self, optimizer: optim.Optimizer, known: Parameters, ids: dict[int, int]) -> bool:
        """After the step. False if the parameters have changed their shapes since it began.

        `ids` keeps each parameter's first id, since an optimizer may give it new memory at every step.
        """
        with unseen(self._capture):
            weights = self._list()
            after, gradient = _values(weights), self._gradients(weights)
            if after is None or self._before is None:
                return False
            # An optimizer may clear the gradients itself.
            gradient = self._taken if gradient is None else gradient
            arrays = [self._before, after, torch.zeros_like(after) if gradient is None else gradient]
            if self._taken is not None:
                arrays += [self._taken] if self._stale is None else [self._taken, self._stale]
            if any(array.shape != after.shape for array in arrays):
                return False
            self._on_host = on_host(joined(arrays))
            first, length = address_of(self._on_host), after.numel() * self._on_host.element_size()
            self.addresses = [first + place * length if place < len(arrays) else 0 for place in range(ARRAYS)]
            self.parameters = list(self._describe(weights, optimizer, known, ids))
        return True

    def _describe(
        self, weights: Weights, optimizer: optim.Optimizer, known: Parameters, ids: dict[int, int]
    ) -> Iterator[SampledParameter]:
        rules = [rule_of(optimizer, group) for group in optimizer.param_groups]
        replicas = known.replicas()
        for place, facts in enumerate(known.facts_of([weight for weight, _, _ in weights])):
            weight, part, group = weights[place]
            key, elements = id(weight), part.numel()
            about = ids.setdefault(key, facts.id), facts.name or f"#{place}", dtype_of(part.dtype), elements
            states = key in self._stepped or weight.grad is not None, key in replicas, part is not weight
            yield SampledParameter(*about, picks_of(elements, len(weights))[0], rules[group], *states)


def _values(weights: Weights) -> torch.Tensor | None:
    return joined([picked(part, len(weights)) for _, part, _ in weights]) if weights else None


def _gradient_of(weight: torch.Tensor, part: torch.Tensor) -> torch.Tensor | None:
    gradient = weight.grad
    gradient = local_part(gradient) if gradient is not None else None
    return gradient if gradient is not None and gradient.shape == part.shape else None
