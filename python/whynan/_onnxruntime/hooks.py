"""Hooks the making of sessions. It checks the private parts of ONNX Runtime that the adapter uses."""

from __future__ import annotations

import functools
import inspect
import os
import weakref
from typing import Any

from onnxruntime import InferenceSession, SessionOptions  # type: ignore[import-untyped]

from whynan._onnxruntime import runs
from whynan._onnxruntime.kernels import OwnSession
from whynan._onnxruntime.loading import DATA_FOLDER, Probes, entry, load, own_probes
from whynan._onnxruntime.model import Extras, Model
from whynan._onnxruntime.watch import Watch
from whynan._patches import is_interruption, never_throw
from whynan._session import Session

_CREATE = "_create_inference_session"
_FIELDS = ("_sess", "_model_path", "_model_bytes", "_sess_options", "_outputs_meta")
_RUN_PARAMETERS = ["output_names", "input_feed", "run_options"]

_extras: weakref.WeakKeyDictionary[Any, Extras] = weakref.WeakKeyDictionary()


def attach(recording: Session) -> None:
    _check_private_parts()
    patches = recording.patches
    patches.replace(InferenceSession, _CREATE, _creating)
    patches.replace(SessionOptions, "register_custom_ops_library", _noting_library)
    patches.precede(SessionOptions, "add_initializer", _note_initializer)
    patches.precede(SessionOptions, "add_external_initializers", _note_initializers)
    runs.attach(recording, _watch_for_older)


def _check_private_parts() -> None:
    getattr(InferenceSession, _CREATE)
    # Fields exist only on instances, so look for the code that sets them.
    methods = inspect.getmembers(InferenceSession, inspect.isfunction)
    names = {name for _, method in methods for name in inspect.unwrap(method).__code__.co_names}
    for field in _FIELDS:
        if field not in names:
            raise AttributeError(f"InferenceSession has no {field}")
    # A wrapper that lacked one of its parameters would break the program.
    if list(inspect.signature(InferenceSession.run).parameters)[1:] != _RUN_PARAMETERS:
        raise TypeError("InferenceSession.run has other parameters")


def _noting_library(original: Any) -> Any:
    def register(options: Any, path: Any) -> None:
        original(options, path)
        found = os.path.abspath(path) if os.path.exists(path) else path
        _extras.setdefault(options, Extras()).libraries.append(found)

    return register


def _note_initializer(options: Any, name: str, value: Any) -> None:
    _extras.setdefault(options, Extras()).initializers[name] = value


def _note_initializers(options: Any, names: list[str], values: list[Any]) -> None:
    _extras.setdefault(options, Extras()).initializers.update(zip(names, values, strict=False))


def _creating(original: Any) -> Any:
    def create(session: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(session, OwnSession):
            return original(session, *args, **kwargs)  # type: ignore[no-any-return]
        initialise = functools.partial(original, session, *args, **kwargs)
        model = _model_of(session)
        if model:
            probes = load(session, model, (args, kwargs), initialise)
        else:
            probes = Probes()
            initialise()
        never_throw(_start_watch)(session, model, probes)

    return create


def _model_of(session: Any) -> Model | None:
    options, path = session._sess_options, session._model_path
    if path and not os.path.isfile(path):
        return None  # a pipe can be read only once
    extras = Extras() if options is None else _extras.get(options, Extras())
    try:
        return Model(path or session._model_bytes or b"", entry(options, DATA_FOLDER), extras)
    except Exception as error:  # the runtime's errors have no common base
        if is_interruption(error):
            raise
        return None


def _start_watch(session: Any, model: Model | None, probes: Probes) -> Watch:
    if model:
        model.note_loaded()
    inputs = [*InferenceSession.get_inputs(session), *session.get_overridable_initializers()]
    name = os.path.basename(os.fsdecode(session._model_path or "the model"))
    is_on_cpu = InferenceSession.get_providers(session) == ["CPUExecutionProvider"]
    if model and model.squares_float16 and not is_on_cpu:  # which computes such a norm in float32
        probes.lack = "a float16 norm is written out node by node; export it as one node, or in float32"
    watch = Watch(model, name, {input.name: input.type for input in inputs}, probes)
    runs.watches[session._sess] = watch
    return watch


def _watch_for_older(session: Any) -> Watch:
    """For a session that was made before the recording began."""
    model = _model_of(session)
    lack = "the session was made before whynan.watch(); make it inside the block"
    return _start_watch(session, model, own_probes(model, lack) if model else Probes())
