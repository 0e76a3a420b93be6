"""Hooks the making of sessions. This is the only module that uses private parts of ONNX Runtime."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from onnxruntime import InferenceSession, SessionOptions  # type: ignore[import-untyped]

from whynan import _core
from whynan._onnxruntime import runs
from whynan._onnxruntime.kernels import OwnSession
from whynan._onnxruntime.model import Extras, Model
from whynan._onnxruntime.watch import Watch
from whynan._patches import is_interruption, never_throw
from whynan._session import Session

_CREATE = "_create_inference_session"
_FIELDS = ("_sess", "_model_path", "_model_bytes", "_sess_options", "_outputs_meta")
_RUN_PARAMETERS = ["output_names", "input_feed", "run_options"]
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# A model with probes is loaded from a copy.
_LARGEST_PROBED_MODEL = 256 << 20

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
        probes = _probes_for(model, session._sess_options, repr((args, kwargs)).lower()) if model else []
        added = [name for name in probes if model and name not in model.outputs]
        if model and added and _loads_with(added, session, model, initialise):
            _hide_outputs(session, len(added))
        else:
            probes = [name for name in probes if name not in added]
            initialise()
        never_throw(_start_watch)(session, model, probes)

    return create


def _loads_with(outputs: list[str], session: Any, model: Model, initialise: Callable[[], None]) -> bool:
    try:
        with _loading(session, model, _core.more_onnx_outputs(outputs)):
            initialise()
    except Exception as error:  # the user's own model then gives the error, if it has one
        if is_interruption(error):
            raise
        return False
    return True


def _entry(options: Any, key: str) -> str:
    with contextlib.suppress(RuntimeError):
        return str(options.get_session_config_entry(key)) if options is not None else ""
    return ""


def _model_of(session: Any) -> Model | None:
    options, path = session._sess_options, session._model_path
    if path and not os.path.isfile(path):
        return None  # a pipe can be read only once
    extras = Extras() if options is None else _extras.get(options, Extras())
    try:
        return Model(path or session._model_bytes or b"", _entry(options, _DATA_FOLDER), extras)
    except (OSError, ValueError):
        return None


def _probes_for(model: Model, options: Any, providers: str) -> list[str]:
    """None where more outputs would change what the session computes, writes or captures."""
    if (
        model.has_float16  # an output is rounded, where the CPU provider would have kept float32
        or model.data_files
        or model.size > _LARGEST_PROBED_MODEL
        or (options is not None and (options.optimized_model_filepath or options.enable_profiling))
        or _entry(options, "ep.context_enable") == "1"  # which saves a compiled model beside the file
        or "graph" in providers  # a CUDA graph, say, has fixed outputs
        or "cache" in providers
    ):
        return [name for name in model.sinks if name in model.outputs]
    return model.sinks


@contextlib.contextmanager
def _loading(session: Any, model: Model, suffix: bytes) -> Iterator[None]:
    """From a file, since a copy in memory would raise the program's peak by the model's size."""
    source = session._model_path, session._model_bytes
    with tempfile.NamedTemporaryFile(prefix="whynan-", suffix=".onnx") as file:
        file.writelines([model.content(), suffix])
        file.flush()
        session._model_path, session._model_bytes = file.name, None
        try:
            yield
        finally:
            session._model_path, session._model_bytes = source


def _hide_outputs(session: Any, count: int) -> None:
    session._outputs_meta = session._outputs_meta[:-count]
    if getattr(session, "_output_meminfos", None):
        session._output_meminfos = session._output_meminfos[:-count]


def _start_watch(session: Any, model: Model | None, probes: list[str]) -> Watch:
    if model:
        model.hold_data_files()
    inputs = [*InferenceSession.get_inputs(session), *session.get_overridable_initializers()]
    name = os.path.basename(os.fsdecode(session._model_path or "the model"))
    watch = Watch(model, name, {input.name: input.type for input in inputs}, probes)
    runs.watches[session._sess] = watch
    return watch


def _watch_for_older(session: Any) -> Watch:
    """For a session that was made before the recording began."""
    model = _model_of(session)
    return _start_watch(
        session, model, [name for name in model.sinks if name in model.outputs] if model else []
    )
