"""The watch on one InferenceSession: it judges each run from its feeds and outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from whynan._core import (
    CompiledProgram,
    Place,
    Risk,
    Sink,
    Trial,
    Value,
    recorder,
    run_passes,
    size_of,
    trips_among,
    values,
)
from whynan._onnxruntime.interpreter import Interpreter
from whynan._onnxruntime.kernels import Kernels
from whynan._onnxruntime.loading import Probes
from whynan._onnxruntime.model import Model
from whynan._onnxruntime.rounding import Rounding
from whynan._onnxruntime.slots import Slot, UnreadableError, feed_slot, on_host
from whynan._onnxruntime.tracer import Lines, Tracer, current_lines, op_named, stack_at, values_of
from whynan._replay import Replay
from whynan._session import Session
from whynan._values import value_of

Feeds = Callable[[], Mapping[str, Any]]  # they are gathered only for a replay

_ADVICE = "give whynan an .onnx model whose nodes all run on the CPU provider"
_UNREADABLE = "it is not a readable ONNX model"
_CLOSED = "a subgraph can take no probes; export it with If, Loop or a plain Scan, and with its types"
_NOT_FETCHED = "their probes or feeds could not be read; use run, or an IOBinding made under the watch"


class Watch:
    def __init__(self, model: Model | None, name: str, input_types: dict[str, str], probes: Probes) -> None:
        """With no model, there is no replay."""
        self.probes = probes.names
        self.hidden = [name for name in probes.names if model and name not in model.outputs]
        self.nodes = max(model.nodes, 1) if model else 1
        self._model = model
        self._kernels = Kernels(model) if model else None
        self._name = name
        self._input_types = input_types
        self._sized = set(probes.sized)
        self._lack = probes.lack or (_CLOSED if model and model.lacks_probes else "")
        self._reads_feeds = bool(model and (model.checked_feeds or model.trusted_weights))
        self._looks_inside = model is not None and model.has_float16  # for what other hardware would do
        self.recording: object = None

    def begin(self, recording: Session) -> None:
        self._rounding = self._model and self._kernels and Rounding(self._model, self._kernels, recording)
        self.rounding_rests = self._rounding.rests if self._rounding else lambda: True
        self.recording = recording
        self.is_plain = False  # if so, finite outputs and probes are all that a run needs
        self._has_run = False
        self._programs: dict[str, CompiledProgram] = {}
        if self._model is None:
            recorder.unwatched(f"the nodes of {self._name}, since {_UNREADABLE}; {_ADVICE}", True)

    def look_inside(self) -> None:
        """Has the first runs replayed, even if nothing about the model asks for it."""
        self._looks_inside = self._model is not None

    def _program(self, doubt: str) -> CompiledProgram:
        """For the runs that this reason keeps from being fully checked, or with none for those that are."""
        if doubt not in self._programs:
            model = self._model
            weights = model.size // np.dtype(np.float32).itemsize if model else 0
            has_float16 = model is not None and model.has_float16
            risk = Risk.RARE if model and model.has_measures else Risk.NONE
            risk = Risk.COMMON if doubt or self._looks_inside else risk
            gap = (
                doubt and f"runs of {self._name} in which a node could hide a NaN or an overflow, as {doubt}"
            )
            self._programs[doubt] = CompiledProgram(
                self._name, _ADVICE, self.nodes, risk, has_float16, True, weights, gap
            )
        return self._programs[doubt]

    def judge(
        self,
        feeds: Feeds,
        names: Sequence[str],
        outputs: Sequence[Any],
        probed: Sequence[Any],
        lines: Lines = (),
    ) -> None:
        """After a run that gave `outputs` for `names`, and `probed` for the other probes."""
        self._judge_health(feeds, names, outputs, probed, lines)
        if self._rounding and not self.rounding_rests():
            self._rounding.follow(lambda: self._slots(feeds), names, outputs, lines or current_lines())

    def _judge_health(
        self, feeds: Feeds, names: Sequence[str], outputs: Sequence[Any], probed: Sequence[Any], lines: Lines
    ) -> None:
        doubt, bad_feeds = self._doubt(feeds, names, outputs, probed)
        program = self._program(doubt)
        is_due = (bool(doubt) or self._looks_inside) and _is_spot_check_due(program, feeds)
        # The first run takes the long way, which leaves an event in the trace.
        if self._has_run and not is_due and not bad_feeds and run_passes([*outputs, *probed], self.nodes):
            return
        self._has_run = True
        try:
            slots = [Slot(data, "") for data in outputs]
            trips = trips_among(values_of(Slot(data, "") for data in probed) + bad_feeds)
        except UnreadableError as error:
            return recorder.unwatched(f"runs of {self._name} that gave {error}", True)
        # One number says little about what a probe held, so news in the feeds counts too.
        is_due = is_due or (
            bool(trips) and not (doubt or self._looks_inside) and _is_spot_check_due(program, feeds)
        )
        lines = lines or current_lines()
        call, results = Place(op_named("run"), stack_at(lines, self._name)), values_of(slots)
        if trips or is_due or not values.passes(call, results, self.nodes):
            given = self._read(feeds, lines)
            replay = partial(self._replay, given, names, lines)
            inputs = values_of(slot for _, slot in sorted((given or {}).items(), key=itemgetter(0)))
            program.examine(call, inputs, results, replay, is_due, trips, variant=hash(tuple(names)))
            labels = [name for name, slot in zip(names, slots, strict=False) for _ in slot.values]
            values.judge(Sink.ESCAPE, stack_at(lines), "run", results, labels)
        self.is_plain = not (self._lack or self._looks_inside or self._sized or self._reads_feeds)

    def _doubt(
        self, feeds: Feeds, names: Sequence[str], outputs: Sequence[Any], probed: Sequence[Any]
    ) -> tuple[str, list[Value]]:
        """Why finite outputs and probes would not clear this run, if so; and its feeds, if they are bad."""
        others = [name for name in self.probes if name not in names]
        if self._model is None or self._lack:
            return self._lack, []
        if len(probed) < len(others):
            return _NOT_FETCHED, []
        fetched = zip([*names, *others], [*outputs, *probed], strict=False)
        try:
            sized = values_of(Slot(data, "") for name, data in fetched if name in self._sized)
            given = feeds() if self._reads_feeds else {}
            checked = values_of(
                feed_slot(given[name], self._input_types[name])
                for name in self._model.checked_feeds
                if name in given
            )
        except UnreadableError:
            return _NOT_FETCHED, []
        (largest, is_finite), (largest_feed, are_feeds_finite) = size_of(sized), size_of(checked)
        doubt = ""
        if max(largest, largest_feed) > self._model.limit or not is_finite:
            doubt = f"an input or a value inside was above {self._model.limit:.0e}; scale the inputs down"
        elif not self._model.trusted_weights.isdisjoint(given):
            doubt = "a feed replaced an initializer; make that a plain input"
        return doubt, [] if are_feeds_finite else checked

    def failed(self, feeds: Feeds, names: Sequence[str]) -> None:
        """A node has refused its input, which may be an index that was cast from NaN."""
        lines = current_lines()
        self._program("").failed(lambda trial: self._replay(self._read(feeds, lines), names, lines, trial))

    def _slots(self, feeds: Feeds) -> dict[str, Slot]:
        omitted = {name: None for name, type in self._input_types.items() if type.startswith("optional")}
        with np.errstate(all="ignore"):
            given = {**omitted, **feeds()}
            return {name: feed_slot(data, self._input_types[name]) for name, data in given.items()}

    def _read(self, feeds: Feeds, lines: Lines) -> dict[str, Slot] | None:
        try:
            slots = self._slots(feeds)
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


def _is_spot_check_due(program: CompiledProgram, feeds: Feeds) -> bool:
    arrays = []
    with contextlib.suppress(UnreadableError):
        arrays = [on_host(data) for _, data in sorted(feeds().items(), key=itemgetter(0))]
    return program.is_spot_check_due([value_of(a) for a in arrays if isinstance(a, np.ndarray)])
