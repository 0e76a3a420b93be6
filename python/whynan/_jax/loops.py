"""What the recorder is shown of a loop. A long one runs its uneventful iterations compiled."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from whynan._core import LOOP_OPS_TO_REPLAY, recorder, values
from whynan._jax.context import Context
from whynan._jax.evaluate import compiled
from whynan._jax.gradients import gradients_in, keeps_weights
from whynan._jax.jaxprs import all_eqns, inner_jaxprs, stored
from whynan._jax.ops import place_of
from whynan._jax.probes import folded
from whynan._jax.slots import Slot, slot_of
from whynan._jax.walker import Iteration
from whynan._values import rerun_by

if TYPE_CHECKING:
    from whynan._jax.interpreter import Interpreter

# So many ops take about as long to replay as a body takes to compile.
_OPS_BEFORE_COMPILING = 2000


def calls_host(eqn: Any) -> bool:
    has_effect = any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)
    inside = (inner for jaxpr in inner_jaxprs(eqn) for inner in jaxpr.eqns)
    return (
        has_effect or eqn.primitive.name in ("pure_callback", "io_callback") or any(map(calls_host, inside))
    )


def _classes(array: Any) -> tuple[bool, ...]:
    return (bool(np.isnan(array).any()), bool((array == np.inf).any()), bool((array == -np.inf).any()))


def _looks(slots: list[Slot]) -> tuple[object, ...]:
    with np.errstate(all="ignore"):
        return tuple(slot.is_finite or _classes(slot.array) for slot in slots)


class Body:
    def __init__(self, closed: Any) -> None:
        self._closed = closed
        self._gradients = gradients_in(closed.jaxpr)
        self._is_pure = not any(calls_host(eqn) or eqn.effects for eqn in all_eqns(closed.jaxpr))
        self._ops = 0
        self._compiled: Any = None
        self._twins: dict[object, list[Slot]] = {}
        self.keeps_weights = functools.cache(keeps_weights)  # which is asked in each iteration

    def run(self, replay: Interpreter, arguments: list[Slot], context: Context, at: Iteration) -> list[Slot]:
        looks = None
        if self._is_pure and self._ops > _OPS_BEFORE_COMPILING:
            self._compiled = self._compiled or compiled(folded(self._closed, 0, None))
            tripped, *results = map(slot_of, self._compiled(np.float32(0), *(a.array for a in arguments)))
            looks = _looks([tripped, *results, *arguments])
            is_clean = tripped.is_finite and all(result.is_finite for result in results)
            if (is_clean and not replay.training.is_undecided) or self._inherit(results, looks):
                replay.training.count(self._gradients)
                return results
        start = replay.ops
        replay.training.expect(self._gradients)
        results = replay.run(self._closed, arguments, context, at)
        self._ops += replay.ops - start
        self._twins[looks] = results
        return results

    def _inherit(self, results: list[Slot], looks: object) -> bool:
        if self._ops < LOOP_OPS_TO_REPLAY or looks not in self._twins:
            return False
        pairs = zip(results, self._twins[looks], strict=True)
        if not all(result.is_finite or values.inherit(result.value, twin.value) for result, twin in pairs):
            return False
        recorder.unwatched("loop iterations that were not replayed, as they looked like earlier ones", False)
        return True


def part_of(whole: Slot, index: Any, context: Context) -> Slot:
    part = slot_of(whole.array[index])
    if not part.is_finite and not (whole.value.has_origins and values.inherit(part.value, whole.value)):
        rerun = rerun_by([whole.array.shape], lambda wide: [wide[0][index]])
        values.observe(place_of("slice", context, ()), [whole.value], [part.value], rerun)
    return part


def joined(array: Any, parts: list[Slot], context: Context) -> Slot:
    """`array` is made of `parts`, and of finite values. The first part of each kind speaks for the rest."""
    whole = slot_of(array)
    firsts = {looks: part for part, looks in zip(parts[::-1], _looks(parts)[::-1], strict=True)}
    values.observe(place_of("stack", context, ()), [p.value for p in firsts.values()], [whole.value], None)
    return whole


class Rows:
    def __init__(self, aval: Any) -> None:
        self._array = np.zeros(stored(aval).shape, stored(aval).dtype)
        self._bad: dict[int, Slot] = {}

    def put(self, index: int, row: Slot) -> None:
        self._array[index] = row.array
        if not row.is_finite:
            self._bad[index] = row

    def whole(self, context: Context) -> Slot:
        whole = joined(self._array, list(self._bad.values()), context)
        whole.rows = self._bad
        return whole
