"""Repeats sampled runs node by node for the shadow, which judges the outputs that the program got."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from whynan import _core
from whynan._core import SHADOW_BYTES, Place, RoundingSink, Step, Stored
from whynan._onnxruntime.interpreter import Interpreter
from whynan._onnxruntime.kernels import Kernels
from whynan._onnxruntime.model import Model
from whynan._onnxruntime.slots import NUMPY_TYPES, Inputs, Slot, on_host
from whynan._onnxruntime.tracer import Iteration, Lines, Move, op_named, stack_at
from whynan._patches import is_interruption
from whynan._session import Session
from whynan._shadow import Compute, Shadow, TooLargeError, Traced, repeats

_TYPE_NAMES = {dtype: name for name, dtype in NUMPY_TYPES.items()}
# In the shadow's units of work.
_WORK_OF_NODE = 16
_WORK_OF_KERNEL = 200
_ELEMENTS_PER_WORK = 512
_MAX_WORK_OF_RUN = 200_000
# The shadow counts its rest in ops that each take as long as this many nodes. A run takes at least so many.
_NODES_PER_OP = 100
_LEAST_NODES = 10
# A wide copy takes twice as much again.
_LARGEST_TENSOR = SHADOW_BYTES // 4
_LARGEST_MODEL = 4 * SHADOW_BYTES
_RUNS_AFTER_FAILURE = 256


@lru_cache(1)
def _shadow_for(recording: Session) -> Shadow:
    return Shadow(recording.level, lambda: None)  # no value outlasts its run


class Rounding:
    """For one session, in one recording."""

    def __init__(self, model: Model, kernels: Kernels, recording: Session) -> None:
        self._model = model
        self._kernels = kernels
        self._shadow = _shadow_for(recording)
        self._ops = max(model.nodes, _LEAST_NODES) / _NODES_PER_OP
        # A custom op may have effects.
        is_repeatable = not model.is_random and not model.extras.libraries
        fits = self._shadow.is_unlimited or model.size <= _LARGEST_MODEL
        self._runs_to_skip = 0 if is_repeatable and fits else math.inf
        self._runs_after_failure = _RUNS_AFTER_FAILURE

    def rests(self) -> bool:
        """If so, it has counted a run."""
        if self._shadow.ops_to_rest > 0:
            self._shadow.ops_to_rest -= self._ops
            return True
        if self._runs_to_skip > 0:
            self._runs_to_skip -= 1
            return True
        return False

    def follow(
        self, feeds: Callable[[], dict[str, Slot]], names: Sequence[str], outputs: Sequence[Any], lines: Lines
    ) -> None:
        with self._shadow.turn() as is_my_turn:
            if not is_my_turn:
                return
            try:
                with np.errstate(all="ignore"):
                    self._follow(feeds(), names, [on_host(data) for data in outputs], lines)
            except Exception as error:  # the runtime's errors have no common base
                if is_interruption(error):
                    raise
                if not self._shadow.is_unlimited:
                    self._runs_to_skip = self._runs_after_failure
                    self._runs_after_failure *= 2
            self._shadow.note_pass()

    def _follow(self, feeds: dict[str, Slot], names: Sequence[str], outputs: list[Any], lines: Lines) -> None:
        shadow = self._shadow
        follower = _Follower(shadow, self._kernels, lines)
        follower.expect_room(max(self._largest_weight, _bytes_in(feeds.values()), _bytes_of(outputs)))
        for slot in feeds.values():
            slot.traced = Traced(slot.data, is_shared=True)
        with shadow.holding_sinks() as inner_sinks:
            twins = Interpreter(self._model, self._kernels, follower).run(feeds, names)
        pairs = [(real, twin) for real, twin in zip(outputs, twins, strict=True) if twin and _is_array(twin)]
        place = Place(op_named("run"), stack_at(lines))
        for real, twin in pairs:
            if twin.traced and real.dtype.kind == "f" and real.shape == twin.data.shape:
                shadow.judge(RoundingSink.RESULT, place, Traced(real, twin.traced.value))
        # The provider may have computed in a wider type than the model names.
        if pairs and all(repeats(twin.data, real) for real, twin in pairs):
            for sink in inner_sinks:
                shadow.judge(*sink)

    @cached_property
    def _largest_weight(self) -> int:
        return max(map(_bytes_stored, self._model.program().main.stored.values()), default=0)


class _Weight:
    """It is read again whenever it is needed, so that no second copy of the model builds up."""

    def __init__(self, array: np.ndarray[Any, Any], load: Callable[[], Slot]) -> None:
        self.dtype, self.shape, self.size = array.dtype, array.shape, array.size
        self._load = load

    def __array__(self, *_: Any, **__: Any) -> Any:
        return self._load().data


class _Follower:
    """Hands each step of one replay to the shadow."""

    def __init__(self, shadow: Shadow, kernels: Kernels, lines: Lines) -> None:
        self._shadow = shadow
        self._kernels = kernels
        self._lines = lines
        self._kernels_made = kernels.made
        self._work = 0

    def expect_room(self, size: int) -> None:
        if not self._shadow.is_unlimited and (size > _LARGEST_TENSOR or self._work > _MAX_WORK_OF_RUN):
            raise TooLargeError("the run is too large for the default level")

    def loaded(self, name: str, slot: Slot, load: Callable[[], Slot]) -> None:
        if _is_array(slot) and slot.data.nbytes > SHADOW_BYTES >> 12:
            slot.traced = Traced(_Weight(slot.data, load), is_shared=True)

    def ran(
        self,
        step: Step,
        at: Iteration,
        inputs: Inputs,
        outputs: list[Slot],
        run: Callable[[Inputs], list[Slot]],
    ) -> None:
        is_given = [slot is not None for slot in inputs]

        def compute(operands: list[Any], _: object) -> list[Any]:
            slots = (Slot(np.asarray(data), _TYPE_NAMES[data.dtype]) for data in operands)
            results = run([next(slots) if given else None for given in is_given])
            self._note_work([*operands, *(slot.data for slot in results)])
            return [slot.data for slot in results]

        operands = [slot for slot in inputs if slot]
        self._note_work([slot.data for slot in [*operands, *outputs] if _is_array(slot)])
        self.expect_room(_bytes_in(outputs))
        name = _core.neutral_name(_core.Runtime.ONNX, step.op_type)
        if (
            step.op_type in ("Cast", "CastLike")
            and _is_array(outputs[0])
            and outputs[0].data.dtype.kind == "f"
        ):
            # Its type is an attribute, and the shadow stores each result in the type that it wants.
            return self._follow(step, name, lambda given, _: given, operands[:1], outputs)
        self._follow(step, name, compute, operands, outputs)

    def loop_tested(self, step: Step, condition: Slot) -> None:
        """The shadow follows the program's real decisions."""

    def moved(self, step: Step, at: Iteration, op: str, inputs: list[Slot], output: Slot, move: Move) -> None:
        self._note_work([])
        self._follow(step, op, lambda given, _: [move(given)], inputs, [output])

    def _follow(self, step: Step, op: str, compute: Compute, inputs: list[Slot], outputs: list[Slot]) -> None:
        if not all(map(_is_array, [*inputs, *outputs])):
            return
        for slot in inputs:
            slot.traced = slot.traced or Traced(slot.data)
        place = Place(op_named(op), stack_at(self._lines, step.name))
        given = [slot.traced for slot in inputs if slot.traced]
        made = self._shadow.follow(place, compute, given, [slot.data for slot in outputs])
        for slot, traced in zip(outputs, made, strict=True):
            slot.traced = traced

    def _note_work(self, arrays: list[Any]) -> None:
        made, self._kernels_made = self._kernels.made - self._kernels_made, self._kernels.made
        work = _WORK_OF_NODE + made * _WORK_OF_KERNEL + sum(a.size for a in arrays) // _ELEMENTS_PER_WORK
        self._work += work
        self._shadow.note_work(work)


def _is_array(slot: Slot) -> bool:
    return isinstance(slot.data, np.ndarray)


def _bytes_of(arrays: Any) -> int:
    return sum(data.nbytes for data in arrays if isinstance(data, np.ndarray))


def _bytes_in(slots: Any) -> int:
    return _bytes_of(slot.data for slot in slots)


def _bytes_stored(stored: Stored) -> int:
    return math.prod(stored.shape) * NUMPY_TYPES.get(stored.type, np.dtype(np.float16)).itemsize
