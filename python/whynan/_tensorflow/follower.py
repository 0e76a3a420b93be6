"""Hands ops on eager tensors to the shadow, and keeps what that knows of each tensor and variable."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from whynan._core import SHADOW_BYTES, Level, Place, define_op
from whynan._core import tensorflow as native
from whynan._shadow import Compute, Shadow, Traced
from whynan._tensorflow import private
from whynan._tensorflow.compiled import read_variable

FLOATS = {tf.float16, tf.bfloat16, tf.float32, tf.float64}
_NUMBERS = FLOATS | {
    tf.bool,
    tf.int8,
    tf.int16,
    tf.int32,
    tf.int64,
    tf.uint8,
    tf.uint16,
    tf.uint32,
    tf.uint64,
}
# They give their operand.
SAME = {"Identity", "IdentityN", "StopGradient", "PreventGradient", "EnsureShape", "Snapshot", "_EagerConst"}
_UPDATES = {
    "AssignAddVariableOp": (np.add, define_op("add", False)),
    "AssignSubVariableOp": (np.subtract, define_op("sub", False)),
}
# Their results are exact: they draw, call Python, read no value, read bits, or leave an output unfilled.
_LEAVES = ("Random", "TruncatedNormal", "Multinomial", "PyFunc", "Shape", "Size", "Bitcast", "FusedBatchNorm")
# In the shadow's units of work.
_WORK_OF_OP = 14
_WORK_OF_KERNEL = 100
_ELEMENTS_PER_WORK = 2048
# Ops that the shadow has no use for cost work too. This many eager ops take a hundred times a unit of it.
_REST_PER_WORK = 20
# To hold a variable's content makes TensorFlow copy it at the next write.
_BYTES_OF_VARIABLES = SHADOW_BYTES // 4


class _Entry(NamedTuple):
    reference: weakref.KeyedRef[int, Any]
    traced: Traced
    size: int  # the bytes that it shares with no other


class Follower:
    def __init__(self, level: Level) -> None:
        self.shadow = Shadow(level, self.forget)
        self.work = 0  # in this sample
        self.live_bytes = 0
        # By the number of a tensor. A variable's content stands under its handle.
        self._entries: dict[int, _Entry] = {}
        self._freed: list[weakref.KeyedRef[int, Any]] = []
        self._variables: dict[int, int] = {}  # the bytes of each of the program's that is held
        self._kernels: dict[tuple[str, Any], bool] = {}  # whether an op has one for a wide type

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """As the shadow's. The rest is counted natively, so that no Python runs for an op then."""
        native.count_pauses(1)
        try:
            with self.shadow.turn() as is_my_turn:
                yield is_my_turn
        finally:
            native.count_pauses(-1)
            if self.shadow.ops_to_rest > 0:
                native.rest_shadow(max(self.shadow.ops_to_rest, self.work * _REST_PER_WORK))
                self.shadow.ops_to_rest = self.work = 0

    def forget(self) -> None:
        self._entries.clear()
        self._variables.clear()
        self.live_bytes = 0

    def note_work(self, work: int) -> None:
        self.work += work
        self.shadow.note_work(work)

    def known(self, tensor: Any) -> Traced | None:
        entry = self._entries.get(private.number_of(tensor)) if self._entries else None
        return entry.traced if entry else None

    def inexact(self, tensor: Any) -> Traced | None:
        traced = self.known(tensor)
        return traced if traced and traced.value is not None and traced.value.is_inexact else None

    def traced(self, tensor: Any) -> Traced:
        if (traced := self.known(tensor)) is None:
            self.remember(tensor, traced := Traced(private.array_of(tensor)))
        return traced

    def remember(self, tensor: Any, traced: Traced | None, size: int = 0) -> None:
        number = private.number_of(tensor)
        self._drop(number)
        if traced is not None:
            self._entries[number] = _Entry(weakref.KeyedRef(tensor, self._freed.append, number), traced, size)
            self.live_bytes += size

    def _drop(self, number: int) -> None:
        if entry := self._entries.pop(number, None):
            self.live_bytes -= entry.size

    def hold_variable(self, handle: Any, content: Traced | None) -> None:
        """For one of the program's."""
        number = private.number_of(handle)
        if content is not None and number not in self._variables:
            size = content.data.nbytes
            if self.shadow.is_unlimited or sum(self._variables.values()) + size <= _BYTES_OF_VARIABLES:
                self._variables[number] = size
        self.remember(handle, content if number in self._variables else None)

    def content_of(self, handle: Any, tensor: Any) -> Traced | None:
        """What is known of a variable that holds this, unless an op that is not followed has written it."""
        content = self.known(handle)
        if content and np.array_equal(content.data, private.array_of(tensor)):
            return content
        return None

    def can_read(self, tensor: Any) -> bool:
        """A tensor on a GPU has to be copied."""
        if type(tensor) is not private.EagerTensor or tensor.dtype not in _NUMBERS:
            return False
        device = tensor.backing_device
        is_near = "CPU:" in device or (self.shadow.is_unlimited and "GPU:" in device)
        return is_near and device.startswith("/job:localhost/")

    def follow(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: Sequence[Any],
        outputs: Sequence[Any],
        place: Place,
        is_replayed: bool = False,
    ) -> None:
        while self._freed:
            self._drop(number := self._freed.pop().key)
            self._variables.pop(number, None)
        self.note_work(_WORK_OF_OP)
        if op_type in SAME:
            for given, output in zip(inputs, outputs, strict=False):
                if type(given) is private.EagerTensor:
                    self.remember(output, self.known(given))
        elif op_type == "ReadVariableOp":
            if self.can_read(outputs[0]):
                self.remember(outputs[0], self.content_of(inputs[0], outputs[0]))
        elif op_type == "AssignVariableOp" or op_type in _UPDATES:
            handle, operand = inputs
            if self.can_read(operand) and operand.dtype in FLOATS:
                content = self._written(op_type, handle, operand, place)
                (self.remember if is_replayed else self.hold_variable)(handle, content)
        elif outputs and _is_repeatable(op_type) and all(map(self.can_read, [*inputs, *outputs])):
            if op_type == "Cast" and outputs[0].dtype in FLOATS:
                self._compute(place, _cast, inputs, outputs)
            elif any(given.dtype in FLOATS for given in inputs):
                run = partial(self._run, op_type, tuple(attributes or ()), len(outputs))
                self._compute(place, run, inputs, outputs)

    def _compute(self, place: Place, compute: Compute, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        results = [private.array_of(output) for output in outputs]
        made = self.shadow.follow(place, compute, [self.traced(given) for given in inputs], results)
        for output, traced in zip(outputs, made, strict=True):
            self.remember(output, traced, traced.data.nbytes)

    def _written(self, op_type: str, handle: Any, operand: Any, place: Place) -> Traced:
        term = self.traced(operand)
        if op_type not in _UPDATES:
            return term
        update, op = _UPDATES[op_type]
        old, new = self.known(handle), private.array_of(read_variable(handle, operand.dtype))
        with np.errstate(all="ignore"):
            if not old or old.data.shape != new.shape or not np.array_equal(update(old.data, term.data), new):
                return Traced(new)
        return self.shadow.follow(
            Place(op, place.stack), lambda given, _: [update(*given)], [old, term], [new]
        )[0]

    def _run(
        self, op_type: str, attributes: tuple[Any, ...], outputs: int, operands: list[Any], wide: Any
    ) -> list[Any]:
        if (op_type, wide) not in self._kernels:
            self.note_work(_WORK_OF_KERNEL)
        if not self._kernels.setdefault((op_type, wide), True):
            raise NotImplementedError(op_type)
        tensors = [private.tensor_of_array(operand) for operand in operands]
        try:
            results = private.run_op(op_type, tensors, _widened(op_type, attributes, wide), outputs)
        except tf.errors.OpError:
            self._kernels[op_type, wide] = wide is None
            raise
        arrays = [private.array_of(result) for result in results]
        self.note_work(_WORK_OF_OP + sum(array.size for array in [*operands, *arrays]) // _ELEMENTS_PER_WORK)
        return arrays


def _cast(operands: list[Any], _: Any) -> list[Any]:
    """The shadow stores each result in the type that it wants."""
    return operands


@cache
def _is_repeatable(op_type: str) -> bool:
    definition = private.definition_of(op_type)
    if definition is None or definition.is_stateful or any(word in op_type for word in _LEAVES):
        return False
    return not has_hidden_effect(op_type) and not any("func" in each.type for each in definition.attr)


@cache
def has_hidden_effect(op_type: str) -> bool:
    """Some ops that are not marked as stateful overwrite an input, or keep a generator in their kernel."""
    definition = private.definition_of(op_type)
    return definition is None or "Inplace" in op_type or any(each.name == "seed" for each in definition.attr)


@cache
def _type_attributes(op_type: str) -> set[str]:
    return {attribute.name for attribute in private.definition_of(op_type).attr if attribute.type == "type"}


def _widened(op_type: str, attributes: tuple[Any, ...], wide: Any) -> tuple[Any, ...]:
    """Names and values take turns. One that has its default may be None."""
    pairs = []
    for name, value in zip(attributes[::2], attributes[1::2], strict=True):
        if value is not None:
            is_float = wide is not None and name in _type_attributes(op_type) and tf.as_dtype(value) in FLOATS
            pairs += [name, tf.as_dtype(wide) if is_float else value]
    return tuple(pairs)
