"""Reports the losses and the updates of compiled calls, and those outside any."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from whynan import _core
from whynan._core import UpdateFamily, UpdateRule, recorder, xla_steps
from whynan._jax import programs
from whynan._jax.context import live_context
from whynan._jax.devices import Record, record_of, uses_reductions
from whynan._jax.internals import concrete, core, jax, own_work
from whynan._jax.jaxprs import dtype_code, stored
from whynan._jax.programs import Program
from whynan._jax.step_marks import Gradient, Update, is_real, key_of, mark, marks_in
from whynan._jax.step_samples import Sampler, picks_on_device
from whynan._steps import Pass, Picked, Sample, Steps, Weight, picked, picks_of

# On the CPU, a sample takes a copy of the call's inputs.
_MAX_COPIED_BYTES = 256 << 20


def _few(count: int) -> list[int]:
    """The weights that show whether an update goes on from the last."""
    return sorted({0, count // 2, count - 1})


class _Plan:
    """What a program's marks say. The places in `ends` are among its inputs and outputs."""

    def __init__(self, program: Program, marks: list[tuple[Gradient | Update, list[Any]]]) -> None:
        jaxpr = program.jaxpr
        inputs = {jaxpr.invars[index]: place for place, index in enumerate(program.inputs)}
        outputs = [jaxpr.outvars[index] for index in program.outputs]
        self.number = program.number
        self.stored = [stored(var.aval) for var in inputs]
        self.marks: list[tuple[Gradient | Update, slice, list[Any], slice, slice]] = []
        self.ends: list[int] = []
        self.is_wanted: bool | None = None
        wanted: list[tuple[Any, int]] = []
        for what, atoms in marks:
            first, start = len(wanted), len(self.ends)
            count = len(what.names) if isinstance(what, Update) else len(atoms) - 1
            wanted += [(atom, count) for atom in atoms[isinstance(what, Gradient) :]]
            few = _few(count) if isinstance(what, Update) else []
            few = [at for at in few if isinstance(atoms[at], core.Var) and atoms[at] in inputs]
            self.ends += [inputs[atoms[at]] for at in few]
            for at in few:
                # The program may work on a new weight before it returns that.
                same = [place for place, var in enumerate(outputs) if var is atoms[count + at]]
                alike = [place for place, var in enumerate(outputs) if var.aval.shape == atoms[at].aval.shape]
                self.ends += [len(inputs) + place for place in same or alike]
            avals = [atom.aval for atom in atoms[:count]]
            middle = start + len(few)
            self.marks.append(
                (what, slice(first, len(wanted)), avals, slice(start, middle), slice(middle, len(self.ends)))
            )
        self.sampler = Sampler(jaxpr, program.consts, program.inputs, wanted)
        self.is_small = sum(aval.size * aval.dtype.itemsize for aval in self.stored) <= _MAX_COPIED_BYTES

    def want(self, is_wanted: bool) -> None:
        is_wanted = is_wanted and self.sampler.can_sample
        if is_wanted != self.is_wanted and self.is_small:
            self.is_wanted = is_wanted
            xla_steps.set_wanted(self.number, is_wanted)


class _Picks:
    """Of one call. They are computed when they are first asked for."""

    def __init__(self, plan: _Plan, inputs: Sequence[Any]) -> None:
        self._plan, self._inputs = plan, inputs

    @functools.cached_property
    def _parts(self) -> list[Any] | None:
        inputs = [
            np.frombuffer(given, aval.dtype).reshape(aval.shape) if isinstance(given, bytes) else given
            for given, aval in zip(self._inputs, self._plan.stored, strict=True)
        ]
        return self._plan.sampler.take(inputs)

    def gradient(self, part: slice) -> Picked | None:
        return self._parts and np.concatenate(self._parts[part])  # type: ignore[return-value]

    def sample(self, update: Update, avals: list[Any], part: slice) -> tuple[Sample, float] | None:
        return _sample_of(update, avals, self._parts[part]) if self._parts else None


class JaxSteps:
    def __init__(self) -> None:
        self.has_optax = False
        self._steps = Steps()
        self._plans: weakref.WeakKeyDictionary[Program, _Plan | None] = weakref.WeakKeyDictionary()
        self._users: dict[int, weakref.WeakSet[_Plan]] = {}  # by key
        self._left: dict[int, Sequence[int]] = {}  # what stands for the weights that the last update gave
        self._wanted: dict[int, bool] = {}
        self._sites: dict[tuple[int, str], int] = {}

    def site(self, key: int, op: str) -> int:
        if (key, op) not in self._sites:
            self._sites[key, op] = _core.site_for(live_context({}).stack, op)
        return self._sites[key, op]

    def settle(self) -> None:
        self.after_calls()
        self._steps.settle()

    def consider(self, program: Program) -> None:
        """Before a program's first call."""
        if not self.has_optax or program in self._plans:
            return
        self._plans[program] = None
        if not (marks := list(marks_in(program.jaxpr))):
            return
        plan = self._plans[program] = _Plan(program, marks)
        xla_steps.define(program.number, program.losses, plan.ends, len(program.inputs))
        for what, _ in marks:
            self._users.setdefault(what.key, weakref.WeakSet()).add(plan)
            self._wanted.pop(what.key, None)
            if isinstance(what, Update):
                plan.want(True)

    def after_calls(self) -> None:
        """On the CPU."""
        for number, losses, hashes, inputs in xla_steps.take():
            program = programs.by_number.get(number)
            if program is not None and (plan := self._plans.get(program)):
                self._report(plan, losses, hashes, inputs)

    def after_summary(
        self, program: Program, losses: Sequence[float], arrays: Sequence[Any], records: Sequence[Record]
    ) -> None:
        """On another device. It has the inputs that a replay needs, and then the outputs."""
        if plan := self._plans.get(program):
            self._report(plan, losses, [records[at].home for at in plan.ends], arrays[: len(program.inputs)])

    def _report(self, plan: _Plan, losses: Sequence[float], ends: Sequence[int], inputs: Any) -> None:
        picks = _Picks(plan, inputs) if inputs else None
        left = iter(losses)
        for what, part, avals, before, after in plan.marks:
            if isinstance(what, Gradient):
                gradient = functools.partial(picks.gradient, part) if picks else None
                self._steps.add_pass(what.key, Pass(next(left), 1, what.site, gradient))
                continue
            take = functools.partial(picks.sample, what, avals, part) if picks else None
            self._add_update(what, ends[before], ends[after], take)

    def _add_update(
        self,
        update: Update,
        before: Sequence[int],
        after: Sequence[int],
        take: Callable[[], tuple[Sample, float] | None] | None,
    ) -> None:
        key, steps = update.key, self._steps
        left = self._left.get(key, ())
        if not before or not set(before).issubset(left):
            steps.break_off(key)
        self._left[key] = after
        steps.add_update(key, recorder.step(), update.site, take)
        if (is_wanted := steps.wants_sample(key)) != self._wanted.get(key):
            self._wanted[key] = is_wanted
            for plan in self._users.get(key, ()):
                plan.want(is_wanted)

    def mark_gradient(self, loss: Any, gradients: Any) -> None:
        leaves = [leaf for leaf in jax.tree.leaves(gradients) if is_real(leaf)]
        if leaves and is_real(loss):
            key = key_of(leaves)
            mark(Gradient(key, self.site(key, "backward")), [loss, *leaves])

    def eager_gradient(self, loss: Any, gradients: Any) -> None:
        leaves = [leaf for leaf in jax.tree.leaves(gradients) if is_real(leaf)]
        if not self.has_optax or not leaves or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return
        loss, key = concrete(loss), key_of(leaves)
        with own_work():
            number = float(loss) if is_real(loss) and loss.is_fully_addressable else math.nan

        def gradient() -> Picked | None:
            parts = _picks_of_arrays(leaves, len(leaves))
            return np.concatenate(parts) if parts else None

        self._steps.add_pass(key, Pass(number, 1, self.site(key, "backward"), gradient))

    def eager_update(self, update: Update, values: list[Any]) -> None:
        count = len(update.names)

        def take() -> tuple[Sample, float] | None:
            parts = _picks_of_arrays(values, count)
            return _sample_of(update, [value.aval for value in values[:count]], parts) if parts else None

        before, after = ([record_of(values[first + at]).home for at in _few(count)] for first in (0, count))
        self._add_update(update, before, after, take)


def _picks_of_arrays(arrays: Sequence[Any], parameters: int) -> list[Picked] | None:
    if any(array.is_deleted() or not array.is_fully_addressable for array in arrays):
        return None
    with own_work():
        if not uses_reductions():
            return [picked(array, parameters) for array in arrays]
        return [np.asarray(picks_on_device(array, parameters), np.float64) for array in arrays]


def _sample_of(update: Update, avals: list[Any], parts: list[Picked]) -> tuple[Sample, float]:
    count = len(update.names)
    before, after, intended, *gradient = (
        np.concatenate(parts[first : first + count]) for first in range(0, update.arrays, count)
    )
    rates = [
        rule.rate if place is None else float(parts[update.arrays + place][0])
        for rule, place in zip(update.rules, update.rates, strict=True)
    ]
    weights = [
        Weight(name, dtype_code(aval), aval.size, picks_of(aval.size, count)[0])
        for name, aval in zip(update.names, avals, strict=True)
    ]
    rules = [
        UpdateRule(rule.family, rate, *rule.settings, rule.family is not UpdateFamily.OTHER)
        for rule, rate in zip(update.rules, rates, strict=True)
    ]
    # An update of 0 is how Optax freezes a weight.
    is_moved = [bool(part.any()) for part in parts[2 * count : 3 * count]]
    return Sample(weights, rules, is_moved, before, after, gradient[0] if gradient else None, intended), max(
        rates
    )
