"""Wraps each public way to run a session. Probes are fetched with the outputs, and taken off again."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from types import GeneratorType
from typing import Any

# By name, since a program may put a wrapper of its own in their place.
from onnxruntime import InferenceSession, OrtValue  # type: ignore[import-untyped]

from whynan._core import run_passes
from whynan._onnxruntime.bindings import bound_to, note_bindings, probing
from whynan._onnxruntime.devices import readable
from whynan._onnxruntime.kernels import OwnSession
from whynan._onnxruntime.slots import UnreadableError
from whynan._onnxruntime.tracer import current_lines
from whynan._onnxruntime.watch import Feeds, Watch
from whynan._patches import as_program, as_whynan, never_throw
from whynan._session import Session

_NODE_FAILED = "Non-zero status code"

# By the native session, which copies share. In an attribute, a watch would be pickled with the session.
watches: weakref.WeakKeyDictionary[Any, Watch] = weakref.WeakKeyDictionary()


def watch_on(session: Any) -> Watch | None:
    try:
        return watches.get(session._sess)
    except (AttributeError, TypeError):  # the program has taken it away
        return None


def attach(recording: Session, watch_for_older: Callable[[Any], Watch]) -> None:
    runs = _Runs(recording, watch_for_older)
    patches = recording.patches
    patches.replace(InferenceSession, "run", runs.fetching)
    patches.replace(InferenceSession, "run_with_ort_values", runs.fetching_ort_values)
    patches.replace(InferenceSession, "run_async", runs.calling_back)
    patches.replace(InferenceSession, "run_with_iobinding", runs.binding)
    patches.replace(InferenceSession, "run_with_ortvaluevector", runs.filling)
    note_bindings(patches)


class _Runs:
    def __init__(self, recording: Session, watch_for_older: Callable[[Any], Watch]) -> None:
        self._recording = recording
        self._watch_for_older = watch_for_older

    def _watch(self, session: Any) -> Watch | None:
        if isinstance(session, OwnSession) or getattr(session, "_sess", None) is None:
            return None
        if watch_on(session) is None:
            never_throw(self._watch_for_older)(session)
        watch = watch_on(session)
        if watch and watch.recording is not self._recording:
            watch.begin(self._recording)
        return watch

    def _judge(
        self, session: Any, watch: Watch, feeds: Feeds, names: Sequence[str], outputs: Any, probed: Any
    ) -> None:
        def judge() -> None:
            def given() -> dict[str, Any]:
                return {name: readable(session, data) for name, data in feeds().items()}

            watch.judge(given, names, _read(session, outputs), _read(session, probed))

        never_throw(judge)()
        self._recording.stop_if_faulty()

    def fetching(self, original: Any) -> Any:
        recording = self._recording

        # A healthy run of a usual model is the hot path: no closure, no argument packing, one native call.
        def run(session: Any, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
            watch = watch_on(session)
            if watch is None or watch.recording is not recording:
                watch = self._watch(session)
                if watch is None:
                    return original(session, output_names, input_feed, run_options)
            if output_names is not None and type(output_names) is not list:
                if not _are_names(output_names):
                    return original(session, output_names, input_feed, run_options)
                output_names = list(output_names)  # a generator can be read only once
            fetches = output_names
            if watch.probes:
                output_names = _names_of(session, output_names)
                fetches = _with_probes(output_names, watch)
            try:
                outputs = original(session, fetches, input_feed, run_options)
            except Exception as error:
                if _NODE_FAILED in str(error):
                    never_throw(watch.failed)(_given(input_feed), _names_of(session, output_names))
                raise
            if watch.is_plain and watch.rounding_rests() and run_passes(outputs, watch.nodes):
                return outputs[: len(output_names)] if watch.probes else outputs
            names = _names_of(session, output_names)
            own, probed = outputs[: len(names)], outputs[len(names) :]
            self._judge(session, watch, _given(input_feed), names, own, probed)
            return own

        return run

    def fetching_ort_values(self, original: Any) -> Any:
        run = self.fetching(original)

        def run_with_ort_values(
            session: Any, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
        ) -> Any:
            return run(session, output_names, input_dict_ort_values, run_options)

        return run_with_ort_values

    def calling_back(self, original: Any) -> Any:
        def run_async(
            session: Any,
            output_names: Any,
            input_feed: Any,
            callback: Any,
            user_data: Any,
            run_options: Any = None,
        ) -> Any:
            if (watch := self._watch(session)) is None or not _are_names(output_names or ()):
                return original(session, output_names, input_feed, callback, user_data, run_options)
            names, feeds, lines = _names_of(session, output_names), dict(input_feed), current_lines()

            @as_whynan
            def finished(outputs: Any, data: Any, error: str) -> Any:
                if not error:
                    never_throw(watch.judge)(
                        lambda: feeds, names, outputs[: len(names)], outputs[len(names) :], lines
                    )
                return as_program(callback)(outputs[: len(names)], data, error)

            self._recording.stop_if_faulty()  # not in the runtime's thread, which an exception would kill
            fetches = _with_probes(names, watch)
            return original(session, fetches, input_feed, finished, user_data, run_options)

        return run_async

    def binding(self, original: Any) -> Any:
        def run_with_iobinding(session: Any, iobinding: Any, run_options: Any = None) -> None:
            watch = self._watch(session)
            if watch is None:
                return original(session, iobinding, run_options)  # type: ignore[no-any-return]
            bound = bound_to(iobinding)
            names = list(bound.outputs)
            added = (
                [name for name in watch.probes if name not in names] if bound.is_complete and names else []
            )
            saved = bound.save_overwritten(session)
            with probing(iobinding, added):
                original(session, iobinding, run_options)
                never_throw(iobinding.synchronize_outputs)()  # a run's options may turn its own wait off
                outputs = iobinding.get_outputs()
            own, probed = outputs[: len(outputs) - len(added)], outputs[len(outputs) - len(added) :]
            names = names if bound.is_complete else [""] * len(own)
            self._judge(session, watch, lambda: {**bound.feeds(session), **saved}, names, own, probed)

        return run_with_iobinding

    def filling(self, original: Any) -> Any:
        def run_with_ortvaluevector(
            session: Any,
            run_options: Any,
            feed_names: Any,
            feeds: Any,
            fetch_names: Any,
            fetches: Any,
            fetch_devices: Any,
        ) -> None:
            original(session, run_options, feed_names, feeds, fetch_names, fetches, fetch_devices)
            if watch := self._watch(session):
                given = dict(zip(feed_names, map(OrtValue, feeds), strict=True))
                self._judge(session, watch, lambda: given, fetch_names, list(map(OrtValue, fetches)), [])

        return run_with_ortvaluevector


def _read(session: Any, outputs: Sequence[Any]) -> Sequence[Any]:
    try:
        return [readable(session, data) for data in outputs]
    except UnreadableError:
        return outputs  # for which the watch gives `unchecked`


def _names_of(session: Any, output_names: Any) -> list[str]:
    return list(output_names or (output.name for output in InferenceSession.get_outputs(session)))


def _are_names(given: Any) -> bool:
    """The runtime has its own errors for anything else."""
    return isinstance(given, Collection | GeneratorType | map) and not isinstance(given, str | bytes | dict)


def _with_probes(names: list[str], watch: Watch) -> list[str]:
    if any(name in names for name in watch.hidden):
        # The runtime has to refuse it. Its message ends at the NUL, and so is the one for the name itself.
        return [name + "\0" if name in watch.hidden else name for name in names]
    return names + [name for name in watch.probes if name not in names]


def _given(feeds: Any) -> Feeds:
    return lambda: feeds
