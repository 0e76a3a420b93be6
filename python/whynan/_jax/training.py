"""Finds the steps, the losses and the weights of a program that has only functions and arrays.

A bad loss or gradient is judged when the next step begins, since only then does it show whether the program
applied it or skipped it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from whynan._core import Operand, Sink, recorder, values, xla_calls
from whynan._jax.slots import Slot

_steps = xla_calls.steps
# A smaller factor of the loss is a weight of the model's, and no loss scale.
_LEAST_FIRST_SCALE = 128
_MAX_HALVINGS = 32


@dataclass
class _Step:
    """What has gone wrong in the step that is under way. Each value comes with its stack."""

    losses: list[tuple[Slot, int]] = field(default_factory=list)
    tested: list[tuple[Slot, int]] = field(default_factory=list)
    updates: list[tuple[Slot, int]] = field(default_factory=list)
    weights: dict[int, Sequence[Slot]] = field(default_factory=dict)  # by site, where they were replayed
    scale: float = 0
    overflowed_half: bool = False  # in the backward pass
    guards_itself: bool = False  # a compiled step tested its values, and returned no bad update

    def __bool__(self) -> bool:
        return bool(self.losses or self.tested or self.updates)


class Training:
    def __init__(self) -> None:
        self._step = _Step()
        self._has_begun = False
        self._is_in_step = False
        self._has_scaler = False
        self._skips = 0
        # Bad losses that left the weights alone with no test, and their step: it may be accumulating.
        self._passed_over: tuple[list[tuple[Slot, int]], int] = [], 0

    @property
    def is_undecided(self) -> bool:
        return bool(self._step)

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Gradients here are other shards or micro-batches of one that has begun."""
        was_in_step, self._is_in_step = self._is_in_step, True
        try:
            yield
        finally:
            self._is_in_step = was_in_step

    def begin(self, site: int, weights: Sequence[Slot], stack: int) -> None:
        """A gradient is about to be taken for `weights`."""
        for weight in weights:
            weight.is_weight = True
        if self._is_in_step:
            return
        tensors = [weight for weight in weights if not weight.is_literal]
        is_ruined = self._has_begun and any(
            _is_spoilt(tensor, bool(self._step.updates)) for tensor in tensors
        )
        is_skipped = False
        if is_ruined or _steps.repeats(site):
            updates = self._step.updates
            is_kept = _are_equal(self._step.weights.get(site), weights)
            is_meant = bool(self._step.tested) or not _steps.is_gathering()
            is_skipped = not is_ruined and is_kept and is_meant and bool(self._step)
            counts = self._close(is_skipped, is_ruined)
            if is_ruined:
                values.judge(
                    Sink.WEIGHT, updates[0][1] if updates else stack, "update", [t.value for t in tensors]
                )
            is_skipped = not counts
        _steps.begin(site, not is_skipped)
        self._step.weights[site] = weights
        self._has_begun = True

    def expect(self, gradients: Sequence[tuple[int, int]]) -> None:
        """What a compiled step does before its gradient is part of that step."""
        if gradients and not self._step and not self._is_in_step:
            _steps.expect(gradients[0][0])

    def end(self, gradients: Sequence[tuple[int, int]], has_updated: bool) -> None:
        """After a compiled function that took gradients."""
        if gradients and not self._step:
            _steps.end(gradients[-1][0], has_updated)

    def count(self, gradients: Sequence[tuple[int, int]]) -> None:
        """For gradients that were not replayed."""
        for site, times in () if self._is_in_step else gradients:
            if self._step and _steps.repeats(site):
                self._close(self._step.guards_itself, False)
            for _ in range(times):
                _steps.begin(site, True)

    def saw_loss(self, loss: Slot, stack: int) -> None:
        self._step.scale = loss.scale
        if not loss.is_finite and not loss.is_literal:
            self._note(self._step.losses, loss, stack)
            # This alone is a skipped batch. It keeps the loss's place before whatever its gradient does.
            values.judge(Sink.ESCAPE, stack, "grad", [loss.value], differentiable=True)

    def saw_half_overflow(self) -> None:
        self._step.overflowed_half = True

    def saw_test(self, tested: Slot, stack: int) -> None:
        if not tested.is_literal and (tested.value.is_from_gradient or self.is_loss(tested)):
            self._note(self._step.tested, tested, stack)

    def saw_update(self, weight: Slot, stack: int) -> None:
        self._note(self._step.updates, weight, stack)

    def saw_results(self, results: Sequence[Slot]) -> None:
        """Those of a compiled function that took a gradient."""
        step = self._step
        if step.tested and not any(_is_spoilt(result) and result.array.ndim for result in results):
            step.updates.clear()
            step.guards_itself = True

    def is_loss(self, slot: Slot) -> bool:
        return bool(self._step.losses) and slot.array.size == 1 and not slot.is_finite

    def finish(self) -> None:
        step = self._step
        # With no next step to show it, a tested gradient may as well have been cleaned and applied.
        is_skipped = (
            bool(step.tested)
            and not step.updates
            and bool(step.losses or self._skips or self._is_scaled(step))
        )
        counts = self._close(is_skipped, bool(step.updates))
        if step.updates:
            values.judge(
                Sink.WEIGHT, step.updates[0][1], "update", [weight.value for weight, _ in step.updates]
            )
        # A program that would have gone on has not stopped for the one batch that it skipped.
        has_gone_on = step.guards_itself and self._skips == 1
        if (counts and (recorder.step() > 0 or step.updates)) or has_gone_on:
            _steps.finish()

    def _note(self, found: list[tuple[Slot, int]], slot: Slot, stack: int) -> None:
        found.append((slot, stack))
        _steps.set_undecided(True)

    def _is_scaled(self, step: _Step) -> bool:
        if step.scale:
            return step.scale >= _LEAST_FIRST_SCALE or self._has_scaler
        # An eager product is not replayed while it is finite, so there the scale is never seen.
        return step.overflowed_half and not step.losses and self._skips < _MAX_HALVINGS

    def _close(self, is_skipped: bool, is_applied: bool) -> bool:
        """Judges the step, and says whether it counts as one."""
        step, self._step = self._step, _Step()
        _steps.set_undecided(False)
        is_scaled = is_skipped and self._is_scaled(step)
        self._skips = self._skips + 1 if is_skipped else 0
        if is_scaled:
            self._has_scaler = True
            recorder.scaler_stepped(recorder.step(), [Operand.scalar(step.scale or 1), Operand.scalar(1)])
            _steps.scaler_skipped()
        is_guarded = not is_scaled and not is_applied and (is_skipped or bool(step.tested))
        earlier = self._passed_over[0] if self._passed_over[1] == recorder.step() else []
        if is_guarded and not step.tested:
            self._passed_over = earlier or step.losses, recorder.step()
        for loss, stack in () if is_guarded else step.losses or (earlier if is_applied else ()):
            values.judge(Sink.LOSS, stack, "grad", [loss.value], differentiable=True)
        if is_skipped:
            for tested, stack in step.tested:
                values.judge(Sink.GRADIENT if is_scaled else Sink.ESCAPE, stack, "isfinite", [tested.value])
        return is_scaled or not is_skipped


def _is_spoilt(slot: Slot, follows_bad_update: bool = False) -> bool:
    """By an update: what a gradient is taken for may also be data, or hold a mask."""
    if slot.is_finite or slot.is_literal:
        return False
    values.identify(slot.value)
    return slot.value.has_origins and (follows_bad_update or slot.value.is_from_gradient)


def _are_equal(before: Sequence[Slot] | None, after: Sequence[Slot]) -> bool:
    return before is not None and all(
        np.array_equal(a.array, b.array) for a, b in zip(before, after, strict=True)
    )
