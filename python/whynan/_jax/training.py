"""Reports to the TrainingTracker the gradients that a call takes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from whynan._core import training
from whynan._jax.slots import Slot

Gradients = Sequence[tuple[int, int]]  # each site, and how many times in a row


class Training:
    def __init__(self) -> None:
        self._is_in_step = False

    @property
    def is_undecided(self) -> bool:
        return training.is_undecided()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Gradients here are other shards or micro-batches of one that has been reported."""
        was_in_step, self._is_in_step = self._is_in_step, True
        try:
            yield
        finally:
            self._is_in_step = was_in_step

    def begin(self, site: int, weights: Sequence[Slot], stack: int) -> None:
        """A gradient is about to be taken for `weights`."""
        for weight in weights:
            weight.is_weight = True
        if not self._is_in_step:
            training.gradient_began(site, [weight.value for weight in weights], stack)

    def expect(self, gradients: Gradients) -> None:
        if gradients and not self._is_in_step:
            training.gradient_expected(gradients[0][0])

    def count(self, gradients: Gradients) -> None:
        """For gradients that were not replayed."""
        for site, times in () if self._is_in_step else gradients:
            training.gradients_began(site, times)

    def end(self, gradients: Gradients, has_updated: bool) -> None:
        if gradients:
            training.gradient_ended(gradients[-1][0], has_updated)
