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
from whynan._torch.capture import Capture, dtype_of, is_readable

if TYPE_CHECKING:
    from whynan._torch.training.parameters import Parameters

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
    is_plain = part.dtype in _FLOATS and part.layout == torch.strided and is_readable(part)
    return part if is_plain and part.numel() > 0 else None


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
        self._stepped: list[bool] = []
        self.parameters: list[SampledParameter] = []
        self.addresses: list[int] = []

    def _list(self) -> list[tuple[torch.Tensor, torch.Tensor, int]]:
        """Each parameter, its part on this rank, and the number of its group."""
        optimizer = self._optimizer()
        groups = enumerate(optimizer.param_groups if optimizer is not None else ())
        every = (
            (weight, local_part(weight), number) for number, group in groups for weight in group["params"]
        )
        return [(weight, part, number) for weight, part, number in every if part is not None]

    def _values(self) -> torch.Tensor | None:
        weights = self._list()
        return joined([picked(part, len(weights)) for _, part, _ in weights]) if weights else None

    def _gradients(self) -> torch.Tensor | None:
        weights = self._list()
        gradients = [_gradient_of(weight, part) for weight, part, _ in weights]
        if all(gradient is None for gradient in gradients):
            return None
        return joined(
            [
                picked(gradient, len(weights))
                if gradient is not None
                else part.new_zeros(picks_of(part.numel(), len(weights))[0])
                for gradient, (_, part, _) in zip(gradients, weights, strict=True)
            ]
        )

    def take_stale(self) -> None:
        with unseen(self._capture):
            self._stale = self._gradients()

    def take_gradients(self) -> None:
        with unseen(self._capture):
            self._taken = self._gradients()

    def take_before(self) -> None:
        with unseen(self._capture):
            self._before = self._values()
            self._stepped = [weight.grad is not None for weight, _, _ in self._list()]

    def finish(self, known: Parameters, ids: dict[int, int]) -> bool:
        """After the step. False if the parameters have changed their shapes since it began.

        `ids` keeps each parameter's first id, since an optimizer may give it new memory at every step.
        """
        optimizer = self._optimizer()
        with unseen(self._capture):
            weights, after = self._list(), self._values()
            if (
                optimizer is None
                or after is None
                or self._before is None
                or self._before.shape != after.shape
            ):
                return False
            gradient = self._gradients()
            gradient = self._taken if gradient is None else gradient
            arrays = [self._before, after, torch.zeros_like(after) if gradient is None else gradient]
            arrays += [self._taken, self._stale] if self._taken is not None else []
            given = [array for array in arrays if array is not None]
            if any(array.shape != after.shape for array in given):
                return False
            self._on_host = on_host(joined(given))
            rules = [rule_of(optimizer, group) for group in optimizer.param_groups]
            facts = known.facts_of([weight for weight, _, _ in weights])
            replicas = known.replicas()
            for place, (weight, part, group) in enumerate(weights):
                elements = part.numel()
                sizes = elements, picks_of(elements, len(weights))[0]
                states = (
                    weight.grad is not None or self._stepped[place],
                    id(weight) in replicas,
                    part is not weight,
                )
                name = facts[place].name or f"#{place}"
                self.parameters.append(
                    SampledParameter(
                        ids.setdefault(id(weight), facts[place].id),
                        name,
                        dtype_of(part.dtype),
                        *sizes,
                        rules[group],
                        *states,
                    )
                )
            first, length = address_of(self._on_host), after.numel() * self._on_host.element_size()
        self.addresses = [first + place * length if place < len(given) else 0 for place in range(6)]
        return True


def _gradient_of(weight: torch.Tensor, part: torch.Tensor) -> torch.Tensor | None:
    gradient = weight.grad
    gradient = local_part(gradient) if gradient is not None else None
    return gradient if gradient is not None and gradient.shape == part.shape else None
