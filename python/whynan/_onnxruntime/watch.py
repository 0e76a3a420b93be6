"""The watch on one InferenceSession: it judges each run from its feeds and outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from whynan import _core
from whynan._core import Place, Risk, Sink, Value, recorder, run_passes, values
from whynan._onnxruntime.interpreter import Inputs, Interpreter
from whynan._onnxruntime.kernels import Kernels
from whynan._onnxruntime.model import Model
from whynan._onnxruntime.slots import Slot, UnreadableError, feed_slot, on_host
from whynan._onnxruntime.spot_checks import Scout, agree, is_float
from whynan._onnxruntime.tracer import Lines, Tracer, current_lines, op_named, stack_at, values_of
from whynan._values import value_of

Feeds = Callable[[], Mapping[str, Any]]  # they are gathered only for a replay

_MAX_REPLAYED_FAILURES = 4


class Watch:
    def __init__(
        self, model: Model | None, name: str, input_types: dict[str, str], probes: Sequence[str]
    ) -> None:
        """`probes` are the sinks that the session has as outputs. With no model, there is no replay."""
        self.probes = list(probes)
        self.hidden = [name for name in probes if model and name not in model.outputs]
        self.nodes = max(model.nodes, 1) if model else 1
        self._model = model
        self._kernels = Kernels(model) if model else None
        self._name = name
        self._input_types = input_types
        has_blind_spots = model is not None and (
            model.has_float16 or model.has_inner_sinks or len(probes) < len(model.sinks)
        )
        has_fused_sinks = model is not None and model.has_fused_sinks
        self._risk = Risk.COMMON if has_blind_spots else Risk.RARE if has_fused_sinks else Risk.NONE
        self._replays = self._new_replays()
        self.recording: object = None
        self.is_plain = False  # if so, finite outputs are all that a run needs

    def begin(self, recording: object) -> None:
        self.recording = recording
        self.is_plain = False
        self._replays = self._new_replays()
        self._failures = 0
        self._has_run = False
        if self._model is None:
            recorder.unwatched(f"the nodes of {self._name}, which is not a readable ONNX model", False)

    def _new_replays(self) -> _core.Replays:
        weights = self._model.size // np.dtype(np.float32).itemsize if self._model else 0
        return _core.Replays(self.nodes, self._risk, weights)

    def look_inside(self) -> None:
        """Has runs spot checked even if nothing about the model asks for it."""
        if self._model is not None and self._risk != Risk.COMMON:
            self._risk, self.is_plain = Risk.COMMON, False
            self._replays = self._new_replays()

    def judge(
        self,
        feeds: Feeds,
        names: Sequence[str],
        outputs: Sequence[Any],
        probed: Sequence[Any],
        lines: Lines = (),
    ) -> None:
        """After a run that gave `outputs` for `names`, and `probed` for the probes."""
        # The first run takes the long way, which leaves an event in the trace.
        passed = self._has_run and run_passes([*outputs, *probed], self.nodes)
        is_due = self._risk != Risk.NONE and self._is_spot_check_due(feeds)
        if passed and not is_due:
            return
        self._has_run = True
        try:
            slots = [Slot(data, "") for data in outputs]
            probes = [Slot(data, "") for data in probed]
        except UnreadableError as error:
            return recorder.unwatched(f"runs of {self._name} that gave {error}", True)
        tripped = [2 * index + slot.has_nan() for index, slot in enumerate(probes) if not slot.is_finite()]
        lines = lines or current_lines()
        call = Place(op_named("run"), stack_at(lines, self._name))
        with np.errstate(all="ignore"):
            if tripped or not (passed or values.passes(call, values_of(slots), self.nodes)):
                self._explain(call, self._read(feeds, lines), names, slots, tripped, lines)
            elif is_due:
                self._spot_check(self._read(feeds, lines), names, slots, lines)
        self.is_plain = self._risk == Risk.NONE

    def failed(self, feeds: Feeds, names: Sequence[str]) -> None:
        """A node has refused its input, which may be an index that was cast from NaN."""
        self._failures += 1
        if self._model and self._failures <= _MAX_REPLAYED_FAILURES:
            lines = current_lines()
            with np.errstate(all="ignore"):
                self._replay(self._read(feeds, lines), names, Tracer(lines))

    def _read(self, feeds: Feeds, lines: Lines) -> dict[str, Slot] | None:
        omitted = {name: None for name, type in self._input_types.items() if type.startswith("optional")}
        try:
            given = {**omitted, **feeds()}
            slots = {name: feed_slot(data, self._input_types[name]) for name, data in given.items()}
        except (UnreadableError, KeyError):
            return None
        for name, slot in slots.items():
            for value in slot.values:
                values.identify(value)
                if not value.has_origins:
                    values.introduce(stack_at(lines, name), value)
        return slots

    def _replay(
        self, feeds: dict[str, Slot] | None, names: Sequence[str], observer: Tracer | Scout
    ) -> tuple[Inputs | None, list[Value]]:
        """The outputs; or None, and the values that were live where the replay could not go on."""
        if self._model is None or self._kernels is None:
            return None, values_of((feeds or {}).values())
        if feeds is None:
            recorder.unwatched(f"the nodes of {self._name}, since its inputs could not be read", False)
            return None, []
        interpreter = None
        try:
            interpreter = Interpreter(self._model, self._kernels, observer)
            outputs = interpreter.run(feeds, names)
            self._replays.count_ops(interpreter.nodes_run)
            return outputs, []
        except Exception as error:  # the runtime's errors have no common base
            start = f" from {interpreter.node} on" if interpreter else ""
            if not self._failures:
                recorder.unwatched(f"the nodes of {self._name}{start}: {error!s:.200}", False)
            scopes = interpreter.scopes if interpreter else [feeds]
            return None, values_of(slot for scope in scopes for slot in scope.values())

    def _explain(
        self,
        call: Place,
        feeds: dict[str, Slot] | None,
        names: Sequence[str],
        slots: list[Slot],
        tripped: list[int],
        lines: Lines,
    ) -> None:
        inputs, outputs = values_of((feeds or {}).values()), values_of(slots)
        looks = [hash((lines, *names)), len(outputs), *tripped]
        if self._replays.is_due(call, inputs, outputs, looks):
            replayed, live = self._replay(feeds, names, Tracer(lines))
            twins = values_of(replayed or [])
            is_random = self._model is not None and self._model.is_random
            if replayed is None or (is_random and not any(twin.has_origins for twin in twins)):
                # The call as one op, so that a birth that is known still takes the blame.
                values.observe(call, [value for value in live if value.has_origins], outputs, None)
                twins = outputs
            if replayed is None and any(probe % 2 for probe in tripped):
                self._note_lost_nan()
            self._replays.settle(call, inputs, outputs, looks, twins)
        _judge_escape(lines, names, slots)

    def _note_lost_nan(self) -> None:
        advice = "give whynan an .onnx model whose nodes all run on the CPU provider"
        recorder.unwatched(f"what a NaN inside {self._name} went on to do; {advice}", True)

    def _is_spot_check_due(self, feeds: Feeds) -> bool:
        with contextlib.suppress(UnreadableError):
            arrays = (on_host(data) for _, data in sorted(feeds().items(), key=itemgetter(0)))
            if self._replays.is_spot_check_due([value_of(a) for a in arrays if isinstance(a, np.ndarray)]):
                return True
        if self._risk == Risk.COMMON:
            recorder.unwatched(f"the inner values of {self._name}, in runs that were not replayed", False)
        return False

    def _spot_check(
        self, feeds: dict[str, Slot] | None, names: Sequence[str], slots: list[Slot], lines: Lines
    ) -> None:
        """Looks first and records second, since what the replay meets counts only if the real run did too."""
        assert self._model is not None
        scout = Scout()
        scouted, _ = self._replay(feeds, names, scout)
        if (
            scouted is None
            and self._risk == Risk.COMMON
            and any(slot.has_nan() for slot in (feeds or {}).values())
        ):
            self._note_lost_nan()
        if feeds is None or (not scout.met_non_finite and all(map(Slot.is_finite, feeds.values()))):
            return
        # The real run may have avoided a birth by a wider type, unless it gave the same outputs.
        is_half = self._model.has_float16
        may_differ = scout.met_birth if is_half else scout.met_overflow and not self._model.is_random
        # Indices are often equal by chance, so they do not show that float16 has really overflowed.
        if scouted and (any(map(is_float, slots)) or not (is_half and scout.met_overflow)):
            may_differ = may_differ and not agree(slots, scouted)
        if may_differ and not is_half:
            return  # a fused kernel has done better than its nodes would
        tracer = Tracer(lines)
        recorder.rehearse(may_differ)
        try:
            replayed, _ = self._replay(feeds, names, tracer)
            if may_differ:
                _judge_escape(lines, names, replayed or [])
            elif replayed and not self._model.is_random:
                tracer.swallowed(self._name, replayed)
        finally:
            recorder.rehearse(False)


def _judge_escape(lines: Lines, names: Sequence[str], slots: Inputs) -> None:
    labels = [name for name, slot in zip(names, slots, strict=False) if slot for _ in slot.values]
    values.judge(Sink.ESCAPE, stack_at(lines), "run", values_of(slots), labels)
