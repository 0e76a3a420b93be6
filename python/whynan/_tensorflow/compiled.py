"""A function that can take no probe ops, as under XLA: it is checked as a whole, and a bad call replayed."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from whynan._core import (
    CompiledProgram,
    Outcome,
    Place,
    Risk,
    Sink,
    Trial,
    Value,
    define_op,
    recorder,
    trips_among,
    values,
)
from whynan._core import tensorflow as native
from whynan._replay import Replay
from whynan._stacks import Line
from whynan._tensorflow import private
from whynan._tensorflow.interpreter import Interpreter, array_of, is_repeatable
from whynan._tensorflow.nodes import all_ops, can_be_held
from whynan._tensorflow.risk import risk_of
from whynan._tensorflow.tracing import Tracing
from whynan._values import value_of

_CALL = define_op("call", False)
_NAME = "a TensorFlow function"
_ADVICE = "run it with tf.config.run_functions_eagerly(True)"
_UNSEEN = f"calls of {_NAME} in which harm could hide, and that had neither probes nor a replay; {_ADVICE}"
_STORED_OVERFLOW = f"calls of {_NAME} that had no replay after a metric's variable had overflowed; {_ADVICE}"
# What each probe has seen, as "0.0", "nan", "inf" or "-inf". Empty if all was finite.
_Trips = tuple[str, ...]


@contextlib.contextmanager
def paused() -> Iterator[None]:
    native.count_pauses(1)
    try:
        yield
    finally:
        native.count_pauses(-1)


def read_variable(handle: Any, dtype: int) -> Any:
    """It shares the variable's memory until that is next written."""
    return private.run_op("ReadVariableOp", [handle], ("dtype", dtype), 1)[0]


def values_of(tensors: Sequence[Any]) -> list[Value]:
    return [value for tensor in tensors if (value := native.value_of(tensor)) is not None]


def _values_to_check(tensors: Sequence[Any]) -> list[Value]:
    """Arrays on a GPU are checked there, and left out if all of them are finite."""
    on_gpu = [tensor for tensor in tensors if native.is_array_on_gpu(tensor)]
    return _values_at_hand(tensors) if on_gpu and _are_finite(on_gpu) else values_of(tensors)


def _values_at_hand(tensors: Sequence[Any]) -> list[Value]:
    return values_of([tensor for tensor in tensors if not native.is_array_on_gpu(tensor)])


def _are_finite(tensors: list[Any]) -> bool:
    summaries = []
    options = "tensor_debug_mode", native.SUMMARY_MODE, "tensor_id", -1, "output_dtype", tf.float32
    for tensor in tensors:
        with tf.device(tensor.backing_device):
            if tensor.dtype == tf.bfloat16:  # for which the summary has no GPU kernel
                (tensor,) = private.run_op("Cast", [tensor], ("SrcT", tf.bfloat16, "DstT", tf.float32), 1)
            summaries += private.run_op("DebugNumericSummaryV2", [tensor], ("T", tensor.dtype, *options), 1)
    total = private.run_op("AddN", summaries, ("N", len(summaries), "T", tf.float32), 1)
    return [value.is_finite() for value in values_of(total)] == [True]


class Compiled:
    def __init__(self, graph: Any, tracing: Tracing, caller: list[Line]) -> None:
        self._graph = weakref.ref(graph)  # which is the key that this is kept under
        self._tracing = tracing
        self._caller = caller
        self._sites: dict[tuple[int, str], native.OpSite] = {}
        self.gives_probes = False  # as the last result of its copy
        is_resource = [given.dtype == tf.resource for given in graph.inputs]
        self.variable_types = [
            private.variable_type(given) if resource else 0
            for given, resource in zip(graph.inputs, is_resource, strict=True)
        ]
        # Those of the inputs that a probe op is given.
        self._held_types = list(itertools.compress(self.variable_types, map(can_be_held, graph.inputs)))
        ops = list(all_ops(graph))
        has_only_variables = is_resource == [code != 0 for code in self.variable_types]
        self.can_replay = has_only_variables and all(map(is_repeatable, ops))
        self._op_count = len(ops)
        writes = [place.variable for op in ops if (place := tracing.birthplace(op)).variable is not None]
        self._training_writes = [write for write in writes if write.use == native.Use.STEP_COUNTER]
        self._training_writes += [write for write in writes if write.use == native.Use.PARAMETER][:1]
        self._takes_gradient = any(tracing.birthplace(op).is_backward for op in ops)
        self._scales_loss = any(write.use == native.Use.LOWERED_SCALE for write in writes)
        self._draws = any("Random" in op.type or op.type == "Multinomial" for op in ops)
        has_float16 = any(output.dtype == tf.float16 for op in ops for output in op.outputs)
        self._risk = risk_of(ops)
        self.program = CompiledProgram(_NAME, _ADVICE, len(ops), self._risk, has_float16)
        read_only = private.read_only_inputs(graph) if any(is_resource) else ()
        self._written = [i for i, code in enumerate(self.variable_types) if code and i not in read_only]

    @property
    def needs_finite_values(self) -> bool:
        """Whether a call in a graph may be replayed though its results and probes are finite."""
        return self._scales_loss or self._is_blind

    @property
    def _is_blind(self) -> bool:
        """Whether only a replay of a call, on its own random numbers, shows that it hid no harm."""
        return self.program.can_hide_harm and not self.gives_probes

    def read_variables(self, arguments: Sequence[Any]) -> dict[int, Any]:
        """Those that the function may write."""
        return {index: read_variable(arguments[index], self.variable_types[index]) for index in self._written}

    def after_eager_call(
        self, arguments: Sequence[Any], before: dict[int, Any], results: Sequence[Any], probes: Any = None
    ) -> None:
        """`probes` is the last result of the function's copy, if that has run in its place."""
        self.gives_probes = probes is not None
        tensors = [*results, *self.read_variables(arguments).values()]
        checked = _values_to_check(tensors)
        call = Place(_CALL, native.stack_here())
        trips = _trips_in(values_of([probes]))
        is_suspect = bool(trips) or self._reads_overflow(arguments)
        passes = not is_suspect and self._passes(call, checked, self._lowers_scale(before, tensors))
        if not passes or (
            self._is_blind and self.is_spot_check_due(values_of([*arguments, *before.values()]))
        ):
            self._examine(call, list(arguments), before, values_of(tensors), passes, trips)
        else:
            self._count_step()

    def _reads_overflow(self, arguments: Sequence[Any]) -> bool:
        """A divisor that comes straight from a variable has no probe."""
        if not native.has_stored_overflow():
            return False
        read = [read_variable(arguments[at], code) for at, code in enumerate(self.variable_types) if code]
        return not all(value.is_finite() for value in _values_to_check(read))

    def is_spot_check_due(self, inputs: list[Value]) -> bool:
        """For a call that looks fine. If it needs one and gets none, that is a gap."""
        if not self._is_blind:
            return False
        is_due = self.can_replay and self.program.is_spot_check_due(inputs)
        is_reported = self.can_replay and self._risk is Risk.COMMON  # by `program`
        if not is_due and not is_reported:
            self.note_not_replayed()
        return is_due

    def note_not_replayed(self) -> None:
        if self._is_blind:
            recorder.unwatched(_UNSEEN, True)

    def _lowers_scale(self, before: dict[int, Any], tensors: Sequence[Any]) -> bool:
        return self._scales_loss and _has_halved(
            _values_at_hand([*before.values()]), _values_at_hand(tensors)
        )

    def after_call_in_graph(self, stack: int, inputs: list[Value], outputs: list[Value]) -> None:
        """A variable is among the inputs as it was before, and follows the outputs as it is now."""
        call = Place(_CALL, stack)
        if not outputs and not self.needs_finite_values:  # a GPU has found them finite
            self._passes(call, [], False)
            self._count_step()
            return
        variables = list(itertools.compress(inputs, self._held_types))
        probes = [outputs.pop(-1 - len(variables))] if self.gives_probes else []
        trips = _trips_in(probes)
        passes = not trips and self._passes(
            call, outputs, self._scales_loss and _has_halved(variables, outputs)
        )
        if not passes or self.is_spot_check_due(inputs):
            self.examine_values(call, inputs, outputs, passes, trips)
        else:
            self._count_step()

    def examine_values(
        self, call: Place, inputs: list[Value], outputs: list[Value], passes: bool, trips: _Trips = ()
    ) -> None:
        with private.eager_mode():
            arguments = [_tensor_like(value) for value in inputs]
            before = {index: arguments[index] for index, code in enumerate(self._held_types) if code}
            self._examine(call, arguments, before, outputs, passes, trips)

    def _passes(self, call: Place, outputs: list[Value], lowers_scale: bool) -> bool:
        if lowers_scale:
            return False  # the scaler has skipped the step, and only a replay can say why
        return values.passes(call, outputs, self._op_count)

    def _count_step(self) -> None:
        """For a call that is not replayed. A replay counts its own."""
        native.report_whole_call(self._training_writes, self._takes_gradient)

    def _examine(
        self,
        call: Place,
        arguments: list[Any],
        before: dict[int, Any],
        outputs: list[Value],
        passes: bool,
        trips: _Trips,
    ) -> None:
        inputs = values_of([before.get(index, argument) for index, argument in enumerate(arguments)])
        result_count = len(outputs) - len(before)
        replay = partial(self._replay, arguments, before, result_count, trips)
        probes = [value_of(np.array(float(seen))) for seen in trips]
        outcome = self.program.examine(call, inputs, outputs, replay, passes, trips_among(probes), not passes)
        if self._draws or outcome is not Outcome.EXPLAINED:
            self.note_not_replayed()
        if outcome is not Outcome.EXPLAINED and native.has_stored_overflow():
            _note_if_finite(outputs[:result_count])
        if outcome is Outcome.STOOD_IN:
            self._count_step()
        if outcome is Outcome.UNEXPLAINED:
            values.judge(Sink.BUFFER, call.stack, "call", outputs[result_count:])

    def _replay(
        self, arguments: list[Any], before: dict[int, Any], result_count: int, trips: _Trips, _: Trial
    ) -> Replay:
        if not self.can_replay:
            return Replay(obstacle="that would repeat an effect, or needs state that is gone")
        interpreter = Interpreter(self._site_of)
        try:
            with paused():
                for index, content in before.items():
                    arguments[index] = new_variable(content)
                results = values_of(interpreter.run(self._graph(), arguments))[:result_count]
                after = [read_variable(arguments[index], self.variable_types[index]) for index in before]
        except tf.errors.OpError as error:
            # Where TensorFlow refuses an argument, such as a label out of range, XLA gives NaN.
            site = interpreter.last_site if isinstance(error, tf.errors.InvalidArgumentError) else None
            return Replay(obstacle=type(error).__name__, refused_at=site.place if site else None)
        # A mask that is born in the replay does not explain what a probe saw.
        is_missed = self._draws and not interpreter.has_met_more_than_masks and {"nan", "inf"} & {*trips}
        obstacle = "other random numbers left it finite" if is_missed else ""
        return Replay(results + values_of(after), (), obstacle, interpreter.ops_run, is_exact=not self._draws)

    def _site_of(self, op: Any) -> native.OpSite:
        key = id(op.graph), op.name
        if key not in self._sites:
            place = self._tracing.birthplace(op)
            place.lines = place.lines or self._caller
            self._sites[key] = place.site(op.name, op.type, op.type)
        return self._sites[key]


def _note_if_finite(results: list[Value]) -> None:
    """An earlier quotient of 0 may have been right, so its replay does not speak for these."""
    if results and all(value.is_finite() for value in results):
        recorder.unwatched(_STORED_OVERFLOW, True)


def _trips_in(probes: list[Value]) -> _Trips:
    return tuple(str(seen) for value in probes if not value.is_finite() for seen in array_of(value))


def _has_halved(variables_before: list[Value], outputs: list[Value]) -> bool:
    return any(map(_is_halved, reversed(variables_before), reversed(outputs)))


def _is_halved(before: Value, after: Value) -> bool:
    if before.shape or after.shape or not before.dtype == after.dtype == "float32":
        return False
    old, new = np.frombuffer(before.content() + after.content(), np.float32)
    return bool(old > 0 and new == old / 2)


def new_variable(content: Any) -> Any:
    attributes = "dtype", content.dtype, "shape", content.shape, "shared_name", private.unshared_name()
    (handle,) = private.run_op("VarHandleOp", [], attributes, 1)
    private.run_op("AssignVariableOp", [handle, content], ("dtype", content.dtype), 0)
    return handle


def _tensor_like(value: Value) -> Any:
    with paused():
        tensor = tf.constant(array_of(value))
    values.identify(value)
    values.inherit(values_of([tensor])[0], value)
    return tensor
