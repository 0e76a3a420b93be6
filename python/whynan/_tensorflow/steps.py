"""Reports a tape's losses and Keras's updates: at once if they are eager, or else after each call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from whynan._core import UpdateFamily, UpdateRule, recorder
from whynan._steps import Pass, Picked, Sample, Settings, Steps, Weight, picks_of
from whynan._tensorflow import private
from whynan._tensorflow.compiled import read_variable
from whynan._tensorflow.cut_off import Offered, survey
from whynan._tensorflow.picks import picks_of_gradient, picks_of_tensor

# Gives the eager tensor that a tensor has been in this call, or None.
Values = Callable[[Any], Any]
# A function gives only the picked elements of a larger gradient, so that it can free the rest.
_MAX_WHOLE = 1 << 18


@dataclass
class Gradients:
    shapes: list[tuple[int, ...]]
    parts: list[tuple[Any, ...]]  # of each: a tensor, or the values and the indices of its rows

    @classmethod
    def of(cls, variables: Sequence[Any], gradients: Sequence[Any]) -> Gradients:
        parts = [
            (one.values, one.indices) if isinstance(one, tf.IndexedSlices) else (one,) for one in gradients
        ]
        return cls([tuple(variable.shape) for variable in variables], parts)

    def shown(self) -> list[tuple[Any, int]]:
        """Each tensor, with the stride of the elements that are needed."""
        sizes = [math.prod(shape) for shape in self.shapes]
        return [
            (part, picks_of(size, len(sizes))[1] if len(parts) == 1 and size > _MAX_WHOLE else 1)
            for size, parts in zip(sizes, self.parts, strict=True)
            for part in parts
        ]

    def picks(self, values: Values) -> Picked | None:
        given = [list(map(values, parts)) for parts in self.parts]
        if any(part is None for parts in given for part in parts):
            return None
        pairs = zip(given, self.shapes, strict=True)
        return np.concatenate([picks_of_gradient(parts, shape, len(given)) for parts, shape in pairs])


@dataclass
class Backward:
    key: int
    site: int
    loss: Any
    scaled: Any  # what the gradients are of
    gradients: Gradients

    def shown(self) -> list[tuple[Any, int]]:
        return [(self.loss, 1), (self.scaled, 1), *self.gradients.shown()]


@dataclass
class Update:
    key: int
    site: int
    optimizer: int
    variables: list[tuple[Any, int]]  # each handle, with TensorFlow's number for its type
    weights: list[Weight]
    family: UpdateFamily
    settings: Settings
    is_plain: bool
    gathers: bool
    rate: Any = None  # a tensor, or a variable's handle and type
    gradients: Gradients | None = None  # after any clipping
    offered: Sequence[Offered] = ()  # only if some are cut off

    def shown(self) -> list[tuple[Any, int]]:
        rates = [(self.rate, 1)] if isinstance(self.rate, tf.Tensor) else []
        return rates + (self.gradients.shown() if self.gradients else [])

    def picks(self) -> Picked:
        count = len(self.variables)
        return np.concatenate([picks_of_tensor(read_variable(*one), count) for one in self.variables])

    def sample(self, before: Picked, values: Values) -> tuple[Sample, float]:
        given = read_variable(*self.rate) if isinstance(self.rate, tuple) else values(self.rate)
        rate = _number_in(given) if given is not None else 0
        rule = UpdateRule(
            self.family if rate > 0 else UpdateFamily.OTHER, rate, *self.settings, self.is_plain
        )
        gradient = self.gradients.picks(values) if self.gradients else None
        count = len(self.weights)
        return Sample(
            self.weights, [rule] * count, [not self.gathers] * count, before, self.picks(), gradient
        ), rate


@dataclass
class Plan:
    """What a function does to train, but not in a loop, a branch or another function."""

    events: list[Backward | Update] = field(default_factory=list)
    places: dict[int, int] = field(default_factory=dict)  # among the further results, by a tensor's id

    def shown(self, graph: Any) -> list[tuple[Any, int]]:
        """The further results that the function's copy is to give."""
        wanted = {id(pair[0]): pair for event in self.events for pair in event.shown()}
        own = [pair for pair in wanted.values() if tf.is_symbolic_tensor(pair[0]) and pair[0].graph is graph]
        self.places = {id(tensor): place for place, (tensor, _) in enumerate(own)}
        return own


def plan_of(graph: Any) -> Plan | None:
    return private.notes_on(graph).get(Plan)


def _number_in(tensor: Any) -> float:
    array = private.array_of(tensor)
    return float(array.item()) if array.size == 1 else math.nan


def _as_it_is(tensor: Any) -> Any:
    return tensor if isinstance(tensor, private.EagerTensor) else None


class TensorFlowSteps:
    def __init__(self) -> None:
        self._steps = Steps()
        self._optimizers: dict[int, int] = {}  # the last of each key
        self._keys: dict[int, set[int]] = {}  # by the number of a variable's handle
        self._last_steps: dict[int, int] = {}
        self._surveyed: Sequence[Offered] = ()

    def settle(self) -> None:
        if self._surveyed:
            with private.eager_mode():
                survey(self._steps.health, self._surveyed, recorder.step(), 0)
        self._steps.settle()

    def note_assignment(self, handle: Any) -> None:
        for key in self._keys.get(private.number_of(handle), ()):
            self._steps.break_off(key)

    def begin(self, events: Sequence[Backward | Update]) -> Callable[[Values], None]:
        """Returns what is to be called once they have run."""
        step = recorder.step()
        before: dict[int, Picked] = {}
        for event in events:
            if isinstance(event, Update):
                if self._optimizers.get(event.key) != event.optimizer:
                    self._note_optimizer(event)
                if self._steps.wants_sample(event.key):
                    before[event.key] = event.picks()
        return functools.partial(self._report, events, step, before)

    def run_eagerly(self, event: Backward | Update) -> Callable[[], None]:
        return functools.partial(self.begin([event]), _as_it_is)

    def begin_call(self, plan: Plan) -> Callable[[Sequence[Any]], None]:
        """What it returns gets the further results of the function's copy, if that has run."""
        end, places = self.begin(plan.events), plan.places
        return lambda shown: end(
            lambda tensor: shown[places[id(tensor)]] if shown and id(tensor) in places else _as_it_is(tensor)
        )

    def _note_optimizer(self, update: Update) -> None:
        self._optimizers[update.key] = update.optimizer
        self._steps.break_off(update.key)
        for handle, _ in update.variables:
            self._keys.setdefault(private.number_of(handle), set()).add(update.key)

    def _report(
        self, events: Sequence[Backward | Update], step: int, before: dict[int, Picked], values: Values
    ) -> None:
        for event in events:
            if isinstance(event, Update):
                picks = before.pop(event.key, None)
                take = None if picks is None else functools.partial(event.sample, picks, values)
                # The recorder goes on to a step with its first op, which may come before the call or in it.
                number = min(max(self._last_steps.get(event.key, -1) + 1, step), recorder.step())
                self._last_steps[event.key] = number
                if event.offered and self._steps.health.begin_pass():
                    self._surveyed = event.offered
                    survey(self._steps.health, event.offered, number, event.site)
                self._steps.add_update(event.key, number, event.site, take)
            elif (given := values(event.loss)) is not None:
                loss = _number_in(given)
                scaled = None if event.scaled is event.loss else values(event.scaled)
                scale = _number_in(scaled) / loss if scaled is not None and loss else 1
                gradient = functools.partial(event.gradients.picks, values)
                self._steps.add_pass(event.key, Pass(loss, scale or 1, event.site, gradient))
