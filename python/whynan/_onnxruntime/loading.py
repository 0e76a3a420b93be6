"""Has a session load a copy of its model that has probes, where that changes nothing else."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import onnxruntime as ort  # type: ignore[import-untyped]

from whynan import _core
from whynan._onnxruntime.model import Model
from whynan._patches import is_interruption

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# IR version 8, opset 17, and a graph with no nodes.
_EMPTY_MODEL = b"\x08\x08\x42\x02\x10\x11\x3a\x03\x12\x01g"
_OFF = ("", "0", "false")


@dataclass
class Probes:
    """The outputs that each run has to fetch."""

    names: list[str] = field(default_factory=list)
    sized: list[str] = field(default_factory=list)  # those that have to be within the model's limit
    lack: str = ""  # if the model needs more, why it has not got them and what to do


def own_probes(model: Model, lack: str) -> Probes:
    """For a session that has loaded the model as it is."""
    names = [name for name in model.sinks if name in model.outputs]
    sized = [name for name in model.sized_sinks if name in names]
    return Probes(names, sized, lack if model.needs_copy else "")


def entry(options: Any, key: str) -> str:
    with contextlib.suppress(RuntimeError):
        return str(options.get_session_config_entry(key)) if options is not None else ""
    return ""


def load(session: Any, model: Model, arguments: Any, initialise: Callable[[], None]) -> Probes:
    """`initialise` makes the native session, with these `arguments` for its providers."""
    lack = _obstacle(session, model, arguments)
    if model.needs_copy and not lack:
        try:
            with _probed_copy(session, model) as added:
                initialise()
        except Exception as error:  # the user's own model then gives the error, if it has one
            if is_interruption(error):
                raise
            lack = "a copy with probes could not be loaded; make room in TMPDIR, or simplify the model"
        else:
            _hide_outputs(session, len(added.names))
            own = own_probes(model, "")
            return Probes(
                own.names + added.names,
                model.sized_sinks + added.sized,
                "" if added.has_every_measure else "it imports no standard opset for them; import one",
            )
    initialise()
    return own_probes(model, lack)


def _obstacle(session: Any, model: Model, arguments: Any) -> str:
    """Where more outputs would change what the session writes or captures."""
    options = session._sess_options
    if options is not None and options.enable_profiling:
        return "the session is profiled; turn enable_profiling off"
    if (options is not None and options.optimized_model_filepath) or entry(
        options, "ep.context_enable"
    ) == "1":
        return "the session saves its optimised model; run it in a session that does not"
    for option in _options_set(arguments):
        if "cache" in option or option.endswith(("_graph", "graph_enable", "graphcapture")):
            return f"the session has the provider option {option}; turn that off"
    if model.data_files and session._model_path and options is not None:
        if entry(options, DATA_FOLDER):
            return f"its options set {DATA_FOLDER}; leave that out"
        if options.has_providers():
            return "it has external data, and providers in its options; give those to InferenceSession"
    return ""


def _options_set(arguments: Any) -> Iterator[str]:
    """The keys of the providers' options, however they are passed."""
    if isinstance(arguments, dict):
        for key, value in arguments.items():
            if isinstance(value, dict | list | tuple):
                yield from _options_set(value)
            elif value is not None and str(value).lower() not in _OFF:
                yield str(key).lower()
    elif isinstance(arguments, list | tuple):
        for argument in arguments:
            yield from _options_set(argument)


@contextlib.contextmanager
def _probed_copy(session: Any, model: Model) -> Iterator[_core.AddedOutputs]:
    """In a file, since a copy in memory would raise the program's peak by the model's size."""
    path, content, options = session._model_path, session._model_bytes, session._sess_options
    if shutil.disk_usage(tempfile.gettempdir()).free < 2 * model.size:
        raise OSError("the copy would take most of the room that is left")
    with tempfile.NamedTemporaryFile(prefix="whynan-", suffix=".onnx") as file:
        added = model.write_probed(file.name)
        later_options = None
        try:
            session._model_path, session._model_bytes = file.name, None
            if model.data_files:  # for a file, the runtime would look for them beside the copy
                session._model_path, session._model_bytes = None, file.read()
            if model.data_files and path:
                later_options = _copy_of(options, model)
                folder, locations = _real_locations(model)
                session._model_bytes = _core.relocate_onnx_data(session._model_bytes, locations)
                session._sess_options = _copy_of(options, model)
                session._sess_options.add_session_config_entry(DATA_FOLDER, folder)
            yield added
            options = later_options or session._sess_options
        finally:
            session._model_path, session._model_bytes, session._sess_options = path, content, options


def _real_locations(model: Model) -> tuple[str, dict[str, str]]:
    """The runtime follows no link out of the folder that it is given, and a hub's cache is made of links."""
    paths = {name: model.data_path(name) for name in model.data_files}
    if not all(paths.values()):
        raise OSError("the runtime has to decide whether it takes these files")
    folder = os.path.commonpath([os.path.dirname(path) for path in paths.values()])
    return folder, {name: os.path.relpath(path, folder) for name, path in paths.items()}


def _copy_of(options: Any, model: Model) -> Any:
    """The program's own may be used again, and an entry cannot be removed. Only a session can copy them."""
    if options is None:
        return ort.SessionOptions()
    copy = ort.capi._pybind_state.InferenceSession(options, _EMPTY_MODEL, False, False).session_options
    for library in model.extras.libraries:
        copy.register_custom_ops_library(library)
    return copy


def _hide_outputs(session: Any, count: int) -> None:
    kept = len(session._outputs_meta) - count
    session._outputs_meta = session._outputs_meta[:kept]
    if getattr(session, "_output_meminfos", None):
        session._output_meminfos = session._output_meminfos[:kept]
