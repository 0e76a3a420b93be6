"""Lists the trainable parameters for training/idle_watch.h."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from whynan import _core
from whynan._core import Trainable, recorder
from whynan._torch.capture import Capture, dtype_of, operand_of
from whynan._torch.training.parameters import Parameters, in_modules
from whynan._torch.training.samples import address_of, joined, local_part, on_host, picked, unseen

Leaves = dict[int, torch.Tensor]  # by address

# The derivatives that are 0 everywhere.
_FLAT = {f"{op}Backward0" for op in ("Round", "Floor", "Ceil", "Trunc", "Sign")} | {"RoundBackward1"}
_BITS = 64
# Few elements show whether a parameter has changed, so it is picked from as if there were so many of them.
_AS_ONE_OF = 512


class Survey:
    def __init__(self, health: _core.TrainingHealth, known: Parameters, capture: Capture) -> None:
        self._health = health
        self._known = known
        self._capture = capture
        self._has_begun = False

    def look_for_changes(self, optimizers: Sequence[Optimizer]) -> None:
        if self._has_begun:
            self.take(optimizers, None, 0)

    def take(self, optimizers: Sequence[Optimizer], loss: torch.Tensor | None, site: int) -> None:
        if not optimizers and loss is not None:
            return
        self._has_begun = True
        self._known.forget_freed()
        with unseen(self._capture):
            groups = [group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ())]
            optimised = {id(weight): weight for group in groups for weight in group["params"]}
            # A group with no rate is frozen on purpose.
            frozen = {id(weight) for group in groups if _has_no_rate(group) for weight in group["params"]}
            owned = {id(weight): (weight, module) for _, weight, module in in_modules()}
            in_graph, blocked = _parameters_under(loss) if loss is not None else ({}, {})
            loose = {key: leaf for key, leaf in in_graph.items() if isinstance(leaf, torch.nn.Parameter)}
            every = {**{key: weight for key, (weight, _) in owned.items()}, **loose, **optimised}
            pairs = [(w, local_part(w)) for key, w in every.items() if w.requires_grad and key not in frozen]
            weights = [(weight, part) for weight, part in pairs if part is not None]
            if not weights:
                return
            # As in style transfer, or an attack: the model is then meant to stay as it is.
            trains_inputs = optimised.keys().isdisjoint(owned) and not optimised.keys().isdisjoint(in_graph)
            # The optimizer has these in the place of parameters that were made anew, as by loading them.
            replaced = {
                w.shape
                for key, w in optimised.items()
                if key not in owned and key not in in_graph and w.grad is None
            }
            reached = self._sources_of(loss)
            samples = [picked(part, _AS_ONE_OF) for _, part in weights]
            facts = self._known.facts_of([weight for weight, _ in weights])
            trainables, idle = [], []
            for place, (weight, part) in enumerate(weights):
                key, known = id(weight), facts[place]
                is_fixed = trains_inputs or (key in owned and self._known.looks_fixed(*owned[key]))
                is_fixed = is_fixed and weight.shape not in replaced
                sample = known.id, known.name or f"#{place}", dtype_of(part.dtype), samples[place].numel()
                states = (
                    key in in_graph,
                    key in blocked,
                    bool(known.bit & reached),
                    key in optimised,
                    is_fixed,
                )
                trainables.append(Trainable(*sample, weight._version, *states))
                known.bit = 0
                if loss is not None and key in optimised and key not in in_graph:
                    idle.append((known, part))
            # Ops pass these bits on, so that the next survey's loss shows which of them it came from.
            for place, (known, part) in enumerate(idle):
                known.bit = 1 << place * _BITS // len(idle)
                _core.idle_sources(operand_of(self._capture, part), known.bit)
            values = on_host(joined(samples))
            self._health.survey(trainables, address_of(values), recorder.step(), site)

    def _sources_of(self, loss: torch.Tensor | None) -> int:
        part = local_part(loss) if loss is not None else None
        return _core.idle_sources(operand_of(self._capture, part), 0) if part is not None else 0


def _has_no_rate(group: dict[str, Any]) -> bool:
    rate = group.get("initial_lr", group.get("lr"))
    return isinstance(rate, float | int) and rate == 0


def _parameters_under(loss: torch.Tensor) -> tuple[Leaves, Leaves]:
    """The leaves that a backward pass from it would give a gradient, and those that would get only zeros."""
    seen: set[Any] = {None, loss.grad_fn}
    flat: list[Any] = []

    def walk(waiting: list[Any], stops: Container[str]) -> Leaves:
        leaves = {}
        while waiting:
            node = waiting.pop()
            kind = type(node).__name__
            if kind == "AccumulateGrad":
                leaves[id(node.variable)] = node.variable
            if kind in stops:
                flat.append(node)
                continue
            for child, _ in node.next_functions:
                if child not in seen:
                    seen.add(child)
                    waiting.append(child)
        return leaves

    return walk([node for node in seen if node is not None], _FLAT), walk(flat, ())
