"""Replays of runs whose outputs are fine, for models in which harm can hide from outputs and probes."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from whynan import _core
from whynan._core import Step
from whynan._onnxruntime.interpreter import Inputs, Iteration
from whynan._onnxruntime.slots import Slot

_FIRST_RUNS = 2
_GROWTH = 2
_HUGE = 1e15
_FREE_SECONDS = 0.25
_SHARE_OF_TIME = 0.01
# Of the largest output. It allows for rounding to float16 after every node.
_TOLERANCE = 0.02
_HAVE_POLES = ("Div", "Log", "Reciprocal")
_FLOAT_NAMES = {"e": "float16", "f": "float32", "d": "float64"}


class Schedule:
    """The first runs are due, and any whose inputs are much larger than before; others while time allows."""

    def __init__(self, is_sparing: bool) -> None:
        """If `is_sparing`, only a huge or non-finite input makes a run due."""
        self._is_sparing = is_sparing
        self._runs = 0
        self._largest: dict[str, float] = {}
        self._had_non_finite: set[str] = set()
        self._start = time.monotonic()
        self._spent = 0.0

    def is_due(self, feeds: Iterable[tuple[str, object]]) -> bool:
        self._runs += 1
        news = [self._is_news(name, data) for name, data in feeds]
        if self._is_sparing:
            return any(news)
        allowed = _FREE_SECONDS + (time.monotonic() - self._start) * _SHARE_OF_TIME
        return self._runs <= _FIRST_RUNS or any(news) or self._spent < allowed

    def _is_news(self, name: str, data: object) -> bool:
        if not isinstance(data, np.ndarray) or data.dtype.char not in _FLOAT_NAMES:
            return False
        health = _core.BorrowedArray.from_buffer(data).check(_FLOAT_NAMES[data.dtype.char], 1)
        if (health.has_nan or health.has_pos_inf) and name not in self._had_non_finite:
            self._had_non_finite.add(name)
            return True
        if (
            not _GROWTH * self._largest.get(name, _HUGE if self._is_sparing else 0)
            < health.largest
            < math.inf
        ):
            return False
        self._largest[name] = health.largest
        return True

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._spent += time.monotonic() - start


class Scout:
    """Looks at a replay without recording it."""

    def __init__(self) -> None:
        self.met_non_finite = False
        self.met_birth = False
        self.met_overflow = False

    def loaded(self, name: str, slot: Slot) -> None:
        self.met_non_finite |= not slot.is_finite()

    def ran(
        self,
        step: Step,
        at: Iteration,
        inputs: Inputs,
        outputs: list[Slot],
        run: Callable[[Inputs], list[Slot]],
    ) -> None:
        for slot in outputs:
            if slot.is_finite():
                continue
            self.met_non_finite = True
            if step.op_type != "ConstantOfShape" and all(given.is_finite() for given in inputs if given):
                self.met_birth = True
                is_pole = step.op_type in _HAVE_POLES and slot.type != "tensor(float16)"
                self.met_overflow |= not is_pole and is_float(slot) and bool(np.isinf(slot.data).any())

    def moved(self, step: Step, at: Iteration, op: str, inputs: list[Slot], output: Slot) -> None:
        self.met_non_finite |= not output.is_finite()


def is_float(slot: Slot) -> bool:
    return isinstance(slot.data, np.ndarray) and slot.data.dtype.kind == "f"


def agree(real: Sequence[Slot], replayed: Inputs) -> bool:
    """Whether the runtime gave what the replay did, and so met the same values on its way."""

    def is_close(slot: Slot, twin: Slot | None) -> bool:
        if twin is None or not isinstance(slot.data, np.ndarray):
            return twin is not None and twin.is_finite()
        if not is_float(slot) or slot.data.shape != twin.data.shape:
            return np.array_equal(slot.data, twin.data)
        size = np.abs(slot.data, dtype=np.float64).max(initial=0, where=np.isfinite(slot.data))
        return bool(np.allclose(slot.data, twin.data, 0, _TOLERANCE * size, equal_nan=True))

    return all(map(is_close, real, replayed))
