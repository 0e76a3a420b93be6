"""Reports the losses and updates of TensorFlow and JAX to training/training_health.h."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from whynan import _core
from whynan._core import SampledParameter, UpdateRule

Picked = np.ndarray[Any, Any]  # the picked elements of some parameters, one after another, as float64
Settings = tuple[float, float, float, float]  # the two decays, epsilon and weight decay of an UpdateRule
picks_of = cache(_core.picks_of)

_NO_ARRAYS = [0] * 6
# A program may take gradients that lead to no update, for many sets of weights.
_MAX_KEYS = 16
_MAX_PASSES = 1024
# Weights that the program sets so often, each time after so few steps, follow no optimizer's course.
_MAX_RESTARTS = 4
_SHORT_RUN = 16
# If so many first updates go up the gradient, the program maximises, and has no loss.
_CLIMBS = 3


class Weight(NamedTuple):
    name: str
    dtype: int
    elements: int
    picked: int


class Sample(NamedTuple):
    """See Sample in training/sample.h."""

    weights: Sequence[Weight]
    rules: Sequence[UpdateRule]
    has_gradient: Sequence[bool]
    before: Picked
    after: Picked | None
    gradient: Picked | None = None  # if it is not that of the backward passes
    intended: Picked | None = None


class Pass(NamedTuple):
    loss: float
    scale: float
    site: int
    gradient: Callable[[], Picked | None] | None


@dataclass
class Course:
    """The steps by which one optimizer moves some weights on from where it left them."""

    id: int
    steps: int = 0
    restarts: int = 0
    rate: float = 0
    climbs: int = 0  # how many of its first updates went up the gradient
    has_descended: bool = False
    latest: Sample | None = None
    is_broken: bool = False
    passes: list[Pass] = field(default_factory=list)


def picked(array: Any, parameters: int) -> Picked:
    return np.asarray(array).reshape(-1)[:: picks_of(array.size, parameters)[1]].astype(np.float64)


class Steps:
    """A `key` stands for the weights that a gradient is taken for, or that an update moves."""

    def __init__(self) -> None:
        self.health = _core.TrainingHealth()
        self._courses: dict[Hashable, Course] = {}
        self._first_passes: dict[Hashable, Pass] = {}  # for weights that have had no update yet
        self._ids = itertools.count(1)
        self._lock = threading.RLock()

    def wants_sample(self, key: Hashable) -> bool:
        course = self._courses.get(key)
        if course is None:
            return True
        return course.restarts < _MAX_RESTARTS and (course.is_broken or self.health.wants_sample(course.id))

    def add_pass(self, key: Hashable, given: Pass) -> None:
        """Its gradient is asked for only if the step is sampled."""
        with self._lock:
            course = self._courses.get(key)
            if course is None:
                if len(self._first_passes) >= _MAX_KEYS:
                    self._first_passes.clear()
                self._first_passes[key] = given._replace(gradient=None)
                return
            passes = course.passes
            if passes:  # whole gradients are kept for one pass only
                last = passes[-1].gradient
                values = last() if last and self.wants_sample(key) else None
                passes[-1] = passes[-1]._replace(gradient=None if values is None else lambda: values)
            if len(passes) >= _MAX_PASSES:
                return self.end(key)
            passes.append(given)

    def break_off(self, key: Hashable) -> None:
        """The next step does not go on from the last: the program has set the weights, or begun anew."""
        if course := self._courses.get(key):
            course.is_broken = True

    def end(self, key: Hashable) -> None:
        with self._lock:
            if course := self._courses.pop(key, None):
                self.health.optimizer_freed(course.id)

    def add_update(
        self, key: Hashable, step: int, site: int, take: Callable[[], tuple[Sample, float] | None] | None
    ) -> None:
        """`take` gives the sample and the rate."""
        with self._lock:
            course = self._course_for(key)
            passes, course.passes = course.passes, []
            if course.restarts >= _MAX_RESTARTS:
                return
            course.steps += 1
            health = self.health
            for one in () if course.climbs >= _CLIMBS else passes:
                health.add_loss(one.loss, one.scale, one.site)
            sample = taken = None
            try:
                if health.wants_sample(course.id):
                    with np.errstate(all="ignore"):
                        sample, taken = self._sample(course, passes, take)
            except BaseException:
                health.skip_step()
                raise
            if sample is None:
                return health.add_step(course.id, step, course.rate, site, (), _NO_ARRAYS)
            parameters = [
                SampledParameter(course.id << 32 | place, *weight, rule, has_gradient, False, False)
                for place, (weight, rule, has_gradient) in enumerate(zip(*sample[:3], strict=True))
            ]
            arrays = sample.before, sample.after, sample.gradient, taken, None, sample.intended
            addresses = [0 if array is None else array.ctypes.data for array in arrays]
            health.add_step(course.id, step, course.rate, site, parameters, addresses)

    def settle(self) -> None:
        with self._lock:
            self.health.settle()

    def _course_for(self, key: Hashable) -> Course:
        old = self._courses.get(key)
        if old is not None and (not old.is_broken or old.restarts >= _MAX_RESTARTS):
            return old
        course = Course(next(self._ids))
        if old is not None:
            course.passes, course.restarts = old.passes, old.restarts + 1 if old.steps < _SHORT_RUN else 0
            self.end(key)
        elif first := self._first_passes.pop(key, None):
            course.passes = [first]
        self._courses[key] = course
        return course

    def _sample(
        self, course: Course, passes: list[Pass], take: Callable[[], tuple[Sample, float] | None] | None
    ) -> tuple[Sample | None, Picked | None]:
        """With the gradient of the passes."""
        parts = [one.gradient() if one.gradient else None for one in passes]
        known = [part for part in parts if part is not None]
        taken = np.sum(known, axis=0) if known and len(known) == len(parts) else None
        unscaled = None if taken is None else taken / (passes[-1].scale * len(passes))
        if (given := take() if take else None) is None:
            # A jump of the loss shows only after its step, when the weights before it may be gone.
            latest = course.latest
            if latest is None or unscaled is None or unscaled.shape != latest.before.shape:
                return None, None
            return latest._replace(after=None, gradient=unscaled, intended=None), None
        sample, course.rate = given
        if taken is not None and taken.shape != sample.before.shape:
            taken = unscaled = None
        if sample.gradient is None:
            sample = sample._replace(gradient=np.zeros_like(sample.before) if unscaled is None else unscaled)
        if (
            not course.has_descended
            and course.climbs < _CLIMBS
            and taken is not None
            and sample.after is not None
        ):
            slope = float(np.sum(taken * (sample.after - sample.before)))
            course.climbs += slope > 0
            course.has_descended = slope < 0
        course.latest = sample
        return sample, taken
