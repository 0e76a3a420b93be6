"""How values leave torch with no op: for Python, another library, a file or another process."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

import torch

from whynan._core import Sink, recorder
from whynan._patches import as_program, as_whynan, never_throw
from whynan._torch.capture import Capture, device_of, frames, is_readable, plain_parts
from whynan._torch.sinks import Named, Sinks

if TYPE_CHECKING:
    from whynan._session import Session

# Each takes the tensor first. Pickling covers torch.save, torch.package and distributed checkpoints.
_READERS = (
    (torch.Tensor, "tolist", "tolist"),
    (torch.Tensor, "numpy", "numpy"),
    (torch.Tensor, "__reduce_ex__", "save"),
    (torch.Tensor, "__dlpack__", "dlpack"),
    (torch, "to_dlpack", "dlpack"),
    (torch.utils.dlpack, "to_dlpack", "dlpack"),
)
_SCRIPT_WRITERS = (
    "save",
    "save_to_buffer",
    "_save_for_lite_interpreter",
    "_save_to_buffer_for_lite_interpreter",
)
# One of these, by version, reads the tensors for every writer of safetensors. A hook on the writers would
# miss a module that has imported them by name already, as transformers does.
_SAFETENSORS_READERS = ("_flatten", "_flatten_as_ptr")
# For the search among a worker's arguments. A longer list is a data set.
_MAX_NESTING, _MAX_ITEMS = 4, 64


class Exits:
    def __init__(self, session: Session, capture: Capture, sinks: Sinks) -> None:
        self._session = session
        self._capture = capture
        self._sinks = sinks
        self._buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        session, patches = self._session, self._session.patches
        for owner, name, op in _READERS:
            patches.precede(owner, name, partial(self._read, op))
        patches.replace(torch.Tensor, "__repr__", self._unwatched_repr)
        scripted = getattr(torch.jit, "RecursiveScriptModule", None)  # torch is removing TorchScript
        for name in _SCRIPT_WRITERS:
            if scripted is not None and hasattr(scripted, name):
                patches.precede(scripted, name, self._save_model)
        patches.precede(torch.nn.Module, "_save_to_state_dict", self._note_buffers)
        self._watch_handoffs()
        self._watch_shared_memory()
        session.on_import("torch.export", partial(self._watch_exporter, "torch.export", "save"))
        session.on_import("torch.onnx", partial(self._watch_exporter, "torch.onnx", "export"))
        session.on_import("safetensors.torch", self._watch_safetensors)

    def _note_buffers(self, module: torch.nn.Module, *_: object, **__: object) -> None:
        """They may be saved though the module has never run, or is gone."""
        for name, buffer in vars(module).get("_buffers", {}).items():
            self._buffers.update(dict.fromkeys(_storages_of(buffer), name))

    def _judge_saved_buffers(self, tensors: Named) -> None:
        """A file does not say which of its tensors were buffers."""
        for module in (part for root in frames.roots() for part in root.modules()):
            self._note_buffers(module)
        saved = ((storage, tensor) for _, tensor in tensors for storage in _storages_of(tensor))
        self._sinks.judge_buffers(
            [(self._buffers[key], tensor) for key, tensor in saved if key in self._buffers]
        )

    def _escape(self, op: str, tensors: Named) -> None:
        tensors, sinks = list(tensors), recorder.sink_count()
        if self._sinks.judge_leaving(Sink.ESCAPE, op, tensors):
            if op == "save" and recorder.sink_count() != sinks:
                self._judge_saved_buffers(tensors)
            self._session.stop_if_faulty()

    def _read(self, op: str, tensor: object = None, /, *_: object, **__: object) -> None:
        self._escape(op, [("", tensor)])
        if op != "save":  # weights that differ by their training's noise are as good
            self._capture.judge_rounding(tensor, op)

    def _unwatched_repr(self, original: Any) -> Any:
        read = never_throw(self._read)

        # Formatting tests the values for NaN, which would pass for the program's own test.
        def text(tensor: torch.Tensor, **options: Any) -> Any:
            read("print", tensor)
            with self._capture.paused():
                return original(tensor, **options)

        return text

    def _watch_exporter(self, module: str, name: str) -> None:
        self._session.patches.precede(sys.modules[module], name, self._save_model)

    def _save_model(self, *given: Any, **named: Any) -> None:
        self._escape("save", _tensors_of_model(given[0] if given else named.get("model", named.get("ep"))))

    def _watch_safetensors(self) -> None:
        def save(tensors: object, *_: Any, **__: Any) -> None:
            if isinstance(tensors, dict):
                self._escape("save", ((str(key), tensor) for key, tensor in tensors.items()))

        module = sys.modules["safetensors.torch"]
        for name in [name for name in _SAFETENSORS_READERS if hasattr(module, name)] or ["save", "save_file"]:
            self._session.patches.precede(module, name, save)

    def _watch_handoffs(self) -> None:
        reduce: Callable[[torch.Tensor], Any] = torch.multiprocessing.reductions.reduce_tensor

        @never_throw
        def judge(tensor: torch.Tensor) -> None:
            # The receiver's sinks are matched with this one by the clock.
            if self._sinks.judge_leaving(Sink.HANDOFF, "send", [("", tensor)]) and device_of(tensor):
                recorder.catch_up()

        @as_whynan
        def hand_off(tensor: torch.Tensor) -> Any:
            judge(tensor)
            return as_program(reduce)(tensor)

        for kind in torch.Tensor, torch.nn.Parameter:
            ForkingPickler.register(kind, hand_off)
            self._session.patches.callback(ForkingPickler.register, kind, reduce)

    def _watch_shared_memory(self) -> None:
        """What a worker has written there by its end is its result. The reader sees no op bring it."""
        shared: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        at_start: list[tuple[torch.Tensor, int]] = []

        def start(process: Any, *_: Any, **__: Any) -> None:
            given = [*shared.values(), *_leaves_of(vars(process), _MAX_NESTING)]
            tensors = [value for value in given if type(value) in (torch.Tensor, torch.nn.Parameter)]
            at_start[:] = [
                (t, t._version) for t in tensors if is_readable(t) and t.is_shared() and not t.is_inference()
            ]

        def end() -> None:
            if written := [("", tensor) for tensor, version in at_start if tensor._version != version]:
                self._sinks.judge_leaving(Sink.ESCAPE, "shared memory", written)

        patches = self._session.patches
        patches.precede(torch.Tensor, "share_memory_", lambda tensor: shared.update({id(tensor): tensor}))
        patches.precede(BaseProcess, "_bootstrap", start)
        self._session.settle_hooks.append(never_throw(end))


def _leaves_of(value: Any, depth: int) -> Iterator[Any]:
    if type(value) not in (tuple, list, dict):
        yield value
    elif depth and len(value) <= _MAX_ITEMS:
        for item in list(value.values()) if type(value) is dict else value:
            yield from _leaves_of(item, depth - 1)


def _tensors_of_model(model: Any) -> Named:
    """Not by state_dict, which would run the program's hooks."""
    if hasattr(model, "named_parameters"):
        yield from model.named_parameters()
        yield from model.named_buffers()
    # Tracing, freezing and exporting turn other tensors into constants.
    if scripted := getattr(model, "code_with_constants", None):
        yield from scripted[1].const_mapping.items()
    elif not isinstance(model, torch.nn.Module):
        yield from getattr(model, "constants", {}).items()


def _storages_of(value: object) -> list[torch.UntypedStorage]:
    with torch._C.DisableTorchFunction():
        return [part.untyped_storage() for part in plain_parts(value) if is_readable(part)]
