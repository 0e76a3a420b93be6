"""The watch on one InferenceSession: it judges each run from its feeds and outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from whynan._core import CompiledProgram, Place, Risk, Sink, Trial, recorder, run_passes, trips_among, values
from whynan._onnxruntime.interpreter import Interpreter
from whynan._onnxruntime.kernels import Kernels
from whynan._onnxruntime.model import Model
from whynan._onnxruntime.slots import Slot, UnreadableError, feed_slot, on_host
from whynan._onnxruntime.tracer import Lines, Tracer, current_lines, op_named, stack_at, values_of
from whynan._replay import Replay
from whynan._values import value_of

Feeds = Callable[[], Mapping[str, Any]]  # they are gathered only for a replay

_ADVICE = "give whynan an .onnx model whose nodes all run on the CPU provider"
_UNREADABLE = "it is not a readable ONNX model"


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
        self._assume(Risk.COMMON if has_blind_spots else Risk.RARE if has_fused_sinks else Risk.NONE)
        self.recording: object = None

    def begin(self, recording: object) -> None:
        self.recording = recording
        self._assume(self._risk)
        self._has_run = False
        if self._model is None:
            recorder.unwatched(f"the nodes of {self._name}, since {_UNREADABLE}", False)

    def _assume(self, risk: Risk) -> None:
        model = self._model
        weights = model.size // np.dtype(np.float32).itemsize if model else 0
        has_float16 = model is not None and model.has_float16
        self._program = CompiledProgram(self._name, _ADVICE, self.nodes, risk, has_float16, True, weights)
        self._risk = risk
        self.is_plain = False  # if so, finite outputs are all that a run needs

    def look_inside(self) -> None:
        """Has runs spot checked even if nothing about the model asks for it."""
        if self._model is not None and self._risk != Risk.COMMON:
            self._assume(Risk.COMMON)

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
        if passed and not self._is_spot_check_due(feeds):
            return
        self._has_run = True
        try:
            slots = [Slot(data, "") for data in outputs]
            trips = trips_among(values_of(Slot(data, "") for data in probed))
        except UnreadableError as error:
            return recorder.unwatched(f"runs of {self._name} that gave {error}", True)
        lines = lines or current_lines()
        call, results = Place(op_named("run"), stack_at(lines, self._name)), values_of(slots)
        is_suspect = not passed and (trips or not values.passes(call, results, self.nodes))
        if passed or is_suspect or self._is_spot_check_due(feeds):
            given = self._read(feeds, lines)
            replay = partial(self._replay, given, names, lines)
            inputs = values_of(slot for _, slot in sorted((given or {}).items(), key=itemgetter(0)))
            self._program.examine(
                call, inputs, results, replay, not is_suspect, trips, variant=hash(tuple(names))
            )
            labels = [name for name, slot in zip(names, slots, strict=False) for _ in slot.values]
            values.judge(Sink.ESCAPE, stack_at(lines), "run", results, labels)
        self.is_plain = self._risk == Risk.NONE

    def failed(self, feeds: Feeds, names: Sequence[str]) -> None:
        """A node has refused its input, which may be an index that was cast from NaN."""
        lines = current_lines()
        self._program.failed(lambda trial: self._replay(self._read(feeds, lines), names, lines, trial))

    def _is_spot_check_due(self, feeds: Feeds) -> bool:
        if self._risk == Risk.NONE:
            return False
        arrays = []
        with contextlib.suppress(UnreadableError):
            arrays = [on_host(data) for _, data in sorted(feeds().items(), key=itemgetter(0))]
        return self._program.is_spot_check_due([value_of(a) for a in arrays if isinstance(a, np.ndarray)])

    def _read(self, feeds: Feeds, lines: Lines) -> dict[str, Slot] | None:
        omitted = {name: None for name, type in self._input_types.items() if type.startswith("optional")}
        try:
            with np.errstate(all="ignore"):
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

    def _replay(self, feeds: dict[str, Slot] | None, names: Sequence[str], lines: Lines, _: Trial) -> Replay:
        if self._model is None or self._kernels is None:
            return Replay(obstacle=_UNREADABLE)
        if feeds is None:
            return Replay(obstacle="its inputs could not be read")
        interpreter = Interpreter(self._model, self._kernels, Tracer(lines))
        try:
            with np.errstate(all="ignore"):
                twins = values_of(interpreter.run(feeds, names))
        except Exception as error:  # the runtime's errors have no common base
            alive = values_of(slot for scope in interpreter.scopes for slot in scope.values())
            start = f"from {interpreter.node} on: " if interpreter.node else ""
            return Replay(alive=alive, obstacle=f"{start}{error!s:.200}")
        return Replay(twins, ops=interpreter.nodes_run, is_exact=not self._model.is_random)
