"""The shadow of shadow/shadow.h, for the runtimes whose tensors never change and reach Python as arrays.

An adapter runs a sampled call again op by op, and hands each op to `Shadow.follow` with a function that can
run it on other arrays. It keeps the `Traced` of each result with that result, and gives it to `Shadow.judge`
when the program reads it.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from whynan import _core
from whynan._core import Level, Place, Precision, RoundingSink, ShadowNext, Value
from whynan._values import code_of, value_of

# Takes the op's operands, and the type that its floats now have, or None for their own.
Compute = Callable[[list[Any], "np.dtype[Any] | None"], Sequence[Any]]

_WIDER = {"float16": np.float32, "bfloat16": np.float32, "float32": np.float64, "float64": np.float64}

# A replay has repeated a value if it is within this share of it.
_REPEATED = 0.02


class TooLargeError(Exception):
    """A replay would take more than the default level allows."""


class Array:
    """A tensor as the shadow holds it. `is_shared` if the program, or its model, has the same memory."""

    def __init__(self, data: Any, is_shared: bool = False) -> None:
        self.data = data
        self.is_shared = is_shared

    @property
    def value(self) -> Value:
        return value_of(np.asarray(self.data))


class Traced:
    """A real tensor, and what the shadow knows of it. With no `value` it is taken to be exact."""

    def __init__(self, data: Any, value: _core.ShadowValue | None = None, is_shared: bool = False) -> None:
        self.data = data
        self.value = value
        self.is_shared = is_shared


@dataclass(slots=True)
class _Operation:
    compute: Compute
    input_types: list[np.dtype[Any]]
    outputs: list[tuple[np.dtype[Any], tuple[int, ...]]]

    def __call__(self, inputs: list[Array], precision: Precision) -> list[Array] | None:
        types = [*self.input_types, *(dtype for dtype, _ in self.outputs)]
        has_fine = precision.is_float64 or any(is_followed(dtype) and dtype.itemsize > 2 for dtype in types)
        wide = None if precision.is_own else np.dtype(np.float64 if has_fine else np.float32)
        results = self._run(inputs, precision, wide)
        # Many ops have no float64 form.
        if (
            results is None
            and wide == np.dtype(np.float64)
            and any(is_followed(t) and t.itemsize == 2 for t in types)
        ):
            return self._run(inputs, precision, np.dtype(np.float32))
        return results

    def _run(
        self, inputs: list[Array], precision: Precision, wide: np.dtype[Any] | None
    ) -> list[Array] | None:
        try:
            with np.errstate(all="ignore"):
                operands = [
                    _as_asked(np.asarray(array.data), precision).astype(wide or own, copy=False)
                    if is_followed(own)
                    else np.asarray(array.data)
                    for array, own in zip(inputs, self.input_types, strict=True)
                ]
                results = zip(self.compute(operands, wide), self.outputs, strict=True)
                return [
                    Array(_stored(np.asarray(result).reshape(shape), own, precision))
                    for result, (own, shape) in results
                ]
        except Exception:  # many ops have no wide form, and the runtimes' errors have no common base
            return None


@cache  # a dtype's name is slow to get
def is_followed(dtype: np.dtype[Any]) -> bool:
    return dtype.name in _WIDER


def _as_asked(data: Any, precision: Precision) -> Any:
    if not precision.as_type:
        return data
    peak = np.abs(data[np.isfinite(data)]).max(initial=0)
    scale = np.float32(precision.scaled_peak / peak if precision.scaled_peak and peak else 1)
    return (data * scale).astype(precision.as_type).astype(scale.dtype) / scale


def _stored(result: Any, own: np.dtype[Any], precision: Precision) -> Any:
    if not is_followed(own):
        return result.astype(own, copy=False)
    result = result if precision.scaled_peak else _as_asked(result, precision)
    wide = np.float64 if precision.is_float64 else _WIDER[own.name]
    return result.astype(own if precision.is_own or precision.rounds_results else wide, copy=False)


def repeats(twin: Any, real: Any) -> bool:
    """Whether a replay has given what the program got, but for the order of sums and for near ties."""
    if twin.shape != real.shape:
        return False
    if not is_followed(real.dtype):
        return bool(np.count_nonzero(twin != real) <= _REPEATED * real.size)
    is_finite = np.isfinite(real)
    twin, real = (array[is_finite].astype(_WIDER[real.dtype.name]) for array in (twin, real))
    return bool(np.square(twin - real).sum() <= _REPEATED**2 * np.square(real).sum())


class Shadow:
    """One for each runtime and recording. `forget` makes the adapter drop every Traced that it keeps."""

    def __init__(self, level: Level, forget: Callable[[], None]) -> None:
        self._core = _core.Shadow()
        self._forget = forget
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._held: list[tuple[RoundingSink, Place, Traced]] | None = None
        self.is_unlimited = self._core.is_unlimited
        self.ops_to_rest = math.inf if level is Level.sentinel else 0  # the adapter counts them down

    @property
    def bytes(self) -> int:
        """The most memory that it may take."""
        return self._core.bytes

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """The other methods are for a caller that got True. A second thread, or a fork, gets False."""
        if self.ops_to_rest > 0 or self._process != os.getpid() or not self._lock.acquire(blocking=False):
            yield False
            return
        try:
            yield True
            if rest := self._core.ops_to_rest():
                self._forget()
                self.ops_to_rest = rest - 1
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def holding_sinks(self) -> Iterator[list[tuple[RoundingSink, Place, Traced]]]:
        """The sinks inside a replay count only if it `repeats` the real call. The caller judges them then."""
        self._held = []
        try:
            yield self._held
        finally:
            self._held = None

    def follow(
        self, place: Place, compute: Compute, inputs: Sequence[Traced], results: Sequence[Any]
    ) -> list[Traced]:
        """`results` are what the op gave on the real inputs."""
        arrays = [*(given.data for given in inputs), *results]
        if not results or not _core.Shadow.can_follow(place) or not all(code_of(a.dtype) for a in arrays):
            return [Traced(result) for result in results]
        picking = _core.Shadow.picking_operand(place)
        values = [
            self._value_of(Traced(given.data) if at == picking else given) for at, given in enumerate(inputs)
        ]
        operation = _Operation(
            compute, [given.data.dtype for given in inputs], [(r.dtype, r.shape) for r in results]
        )
        asked, made = self._core.follow(
            place, operation, values, [(code_of(r.dtype), r.size) for r in results]
        )
        outputs = [Traced(result, value) for result, value in zip(results, made, strict=True)]
        if asked is ShadowNext.JUDGE_OUTCOME:
            self.judge(RoundingSink.OUTCOME, place, outputs[0])
            return [Traced(results[0])]
        if asked is ShadowNext.JUDGE_RANKING:
            self.judge(RoundingSink.RANKING, place, inputs[0])
        for output in outputs:
            if output.value is not None and output.data.size == 1:
                output.value.note_number(float(output.data.item()))
        return outputs

    def judge(self, sink: RoundingSink, place: Place, tensor: Traced) -> None:
        if tensor.value is None or not tensor.value.is_inexact:
            return
        if self._held is not None:
            return self._held.append((sink, place, tensor))
        self._core.judge(sink, place, tensor.value, Array(tensor.data))

    def judge_gradients(self, gradients: Sequence[Traced]) -> None:
        """It ends a pass."""
        known = [
            (gradient.value, Array(gradient.data)) for gradient in gradients if gradient.value is not None
        ]
        self._core.judge_gradients([value for value, _ in known], [real for _, real in known])

    def note_work(self, ops: int) -> None:
        """For what a replay has cost beyond its ops, in small ops of PyTorch's."""
        self._core.note_work(ops)

    def note_pass(self) -> None:
        self._core.note_pass()

    def _value_of(self, tensor: Traced) -> _core.ShadowValue:
        if tensor.value is None:
            data = tensor.data
            tensor.value = self._core.add_leaf(Array(data, tensor.is_shared), code_of(data.dtype), data.size)
        return tensor.value
