"""Reports calls of compiled code that was given tensors or their addresses, once each has returned."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from whynan._core import recorder
from whynan._patches import Patches, never_throw
from whynan._source.addresses import address_use
from whynan._source.tree import Position
from whynan._torch.capture import Capture, Place, is_readable, operand_of, plain_parts, stacks
from whynan._torch.kernels.extensions import TRUSTED, Extensions
from whynan._torch.kernels.lent_memory import LentMemory, Loan, tensors_of
from whynan._torch.kernels.open_calls import ARRAY_INTERFACE, OpenCalls
from whynan._torch.kernels.own_ops import Operands, Unseen, call_op
from whynan._torch.native import NativeCapture

_SINKS = (
    (torch.autograd, "_engine_run_backward"),
    *((torch.Tensor, name) for name in ("tolist", "numpy", "__repr__", "__reduce_ex__", "__dlpack__")),
)
_MAX_NESTING = 3
_FOREIGN_CALL = "foreign_call"


class _Step:
    """An update by an optimizer that is not torch's."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = weakref.ref(optimizer)
        weights = (w for group in optimizer.param_groups for w in group["params"] if w.requires_grad)
        self.versions = [(weakref.ref(w), w._version) for w in weights if not w.is_inference()]
        self._by_storage: dict[int, list[weakref.ref[torch.Tensor]]] | None = None

    def gradients_for(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        if self._by_storage is None:
            self._by_storage = {}
            for reference, _ in self.versions:
                for part in _floats(reference()):
                    self._by_storage.setdefault(part.untyped_storage()._cdata, []).append(reference)
        for reference in self._by_storage.get(tensor.untyped_storage()._cdata, ()):
            yield from _floats(getattr(reference(), "grad", None))


class _Thread(threading.local):
    step: _Step | None = None
    lone_tensor: Loan | None = None  # of the last call, if that had no other


class ForeignCalls:
    def __init__(self, patches: Patches, capture: Capture) -> None:
        self._patches = patches
        self._capture = capture
        self._lent = LentMemory()
        self._thread = _Thread()
        self._watched_types: weakref.WeakSet[type] = weakref.WeakSet()
        self._watches_sinks = False
        self._after_call = never_throw(self._note_call)
        self._open = OpenCalls()
        self.report_due = never_throw(self._report_due)
        self.note_kernel = never_throw(self._note_kernel)

    def install(self) -> None:
        patches = self._patches
        for owner in torch.Tensor, torch.UntypedStorage, torch.TypedStorage:
            patches.replace(owner, "data_ptr", self._lending)
        patches.follow(ctypes.CDLL, "__getitem__", lambda _: self._watch_ctypes() if self._lent else None)
        Extensions(self._after_call).install(patches)
        patches.callback(register_optimizer_step_pre_hook(never_throw(self._before_step)).remove)
        handle = register_optimizer_step_post_hook(never_throw(self._after_step))
        patches.callback(handle.remove)
        hooks: Any = handle.hooks_dict_ref()
        hooks.move_to_end(handle.id, last=False)  # before the weights are judged
        patches.callback(self._capture.call_before_ops, None)

    def _lending(self, original: Any) -> Any:
        lend = never_throw(self._lend)

        def data_ptr(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            address = original(tensor, *args, **kwargs)
            if not torch.compiler.is_dynamo_compiling():
                caller = sys._getframe().f_back
                if caller is not None and _may_hand_on(caller.f_code):
                    lend(tensor, address, caller)
            return address

        return data_ptr

    def _lend(self, tensor: Any, address: int, caller: FrameType) -> None:
        if not isinstance(tensor, torch.Tensor):
            self._lend_for_good(getattr(tensor, "_untyped_storage", tensor), caller)
            return
        with Unseen():
            if not _may_matter(tensor):
                return
            loan = Loan.of(tensor)
        if self._lent.add(loan, address):
            self._watch_ctypes()
        if self._capture.is_watching() and self._open.add(loan, self._capture.running_node()):
            self._watch_sinks()
            self._capture.call_before_ops(self.report_due)
        else:
            self._lend_for_good(loan.storage(), caller)

    def _lend_for_good(self, storage: Any, caller: FrameType) -> None:
        """For an address that no known call is about to take."""
        if (
            not self._capture.is_watching()
            or storage.device.type not in ("cpu", "cuda")
            or not storage.nbytes()
        ):
            return
        if address_use(Position(caller.f_code.co_filename, caller.f_lineno or 0), "data_ptr").is_compared:
            return
        with Unseen():
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            recorder.lend(stacks.current(), _FOREIGN_CALL, operand_of(self._capture, whole))
            self._flag_writes([whole])

    def _flag_writes(self, tensors: Iterable[torch.Tensor]) -> None:
        """A tape checks only what is left at its end, and code with an address may read at any time."""
        for tensor in tensors:
            if tensor.is_cuda and isinstance(self._capture, NativeCapture):
                self._capture.adapter.flag_writes(tensor.untyped_storage()._cdata)

    def _watch_sinks(self) -> None:
        """These take a tensor with no op."""
        if not self._watches_sinks:
            self._watches_sinks = True
            for owner, name in _SINKS:
                self._patches.precede(owner, name, self._before_sink)

    def _before_sink(self, *_: object, **__: object) -> None:
        if self._open and self._capture.is_watching():
            self._report_due()

    def _report_due(self) -> None:
        for call in self._open.take_ended():
            with Unseen():
                tensors = tensors_of(call.loans)
            self._report(_FOREIGN_CALL, tensors, call.place)
        if not self._open:
            self._capture.call_before_ops(None)

    def _watch_ctypes(self) -> None:
        """Each library and each prototype has a class of its own for its functions."""
        for kind in ctypes._CFuncPtr.__subclasses__():  # type: ignore[attr-defined]
            if kind not in self._watched_types:
                self._watched_types.add(kind)
                if not getattr(kind, "_flags_", 0) & ctypes._FUNCFLAG_PYTHONAPI:  # type: ignore[attr-defined]
                    self._patches.replace(kind, "__call__", self._calling)

    def _calling(self, original: Any) -> Any:
        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(function, *args, **kwargs)
            self._after_call(getattr(function, "__name__", "function"), args, kwargs)
            return result

        return call

    def _note_call(self, name: str, *values: Any) -> None:
        if not self._capture.is_watching():
            return
        given = list(_leaves(values, _MAX_NESTING + 1))
        with Unseen():
            loans = self._lent.loans_at(given)
            tensors = [part for value in given for part in _parts(value)] + tensors_of(loans)
        if loans:
            self._open.discard()  # this was the call that they were for
        if tensors:
            self._report(name, tensors)

    def _note_kernel(self, name: str, given: list[Any]) -> None:
        """For a Triton kernel that may find its addresses in a table."""
        with Unseen():
            tensors = [part for value in given for part in _parts(value)] + tensors_of(self._lent.loans())
        self._report(name, tensors)

    def _report(self, name: str, tensors: Iterable[torch.Tensor], place: Place | None = None) -> None:
        thread, written, read = self._thread, Operands(), Operands()
        with Unseen():
            for tensor in tensors:
                (written if _has_floats(tensor) else read).add(tensor)
            if not written.tensors and not read.tensors:
                return
            # A value may come from one call to the next by memory that is no tensor, as in offloading.
            is_lone = len(written.tensors) == 1
            if is_lone and thread.lone_tensor and (last := thread.lone_tensor.tensor()) is not None:
                read.add(last)
            thread.lone_tensor = Loan.of(written.tensors[0]) if is_lone else None
            for tensor in written.tensors if thread.step else ():
                for gradient in thread.step.gradients_for(tensor) if thread.step else ():
                    read.add(gradient)
            self._flag_writes(written.tensors)
            own = {tensor.untyped_storage()._cdata for tensor in written.tensors}
            reads = [tensor for tensor in read.tensors if tensor.untyped_storage()._cdata not in own]
        with Unseen(is_watched=True):
            self._capture.run_own_op(call_op(name), reads, written.tensors, place=place)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not type(optimizer).step.__module__.startswith("torch."):
            self._thread.step = _Step(optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Its code may hold the weights' addresses from long ago."""
        self._before_sink()
        step = self._thread.step
        if step is None or step.optimizer() is not optimizer:
            return
        with Unseen():
            weights = ((reference(), version) for reference, version in step.versions)
            due = (
                w for w, version in weights if w is not None and w.grad is not None and w._version == version
            )
            unwritten = [part for weight in due for part in _floats(weight)]
        if self._capture.is_watching():
            self._report("step", unwritten)
        self._thread.step = None


@cache
def _may_hand_on(code: CodeType) -> bool:
    folders = [os.path.dirname(getattr(sys.modules.get(name), "__file__", None) or "") for name in TRUSTED]
    is_trusted = any(folder and code.co_filename.startswith(folder + os.sep) for folder in folders)
    return not is_trusted or code.co_name == ARRAY_INTERFACE


def _has_floats(tensor: torch.Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and is_readable(tensor) and tensor.numel() > 0


def _may_matter(tensor: torch.Tensor) -> bool:
    """A NaN may have decided indices or truth values."""
    return _has_floats(tensor) or (
        recorder.may_hold_non_finite() and is_readable(tensor) and tensor.numel() > 0
    )


def _parts(value: object) -> list[torch.Tensor]:
    return [part for part in plain_parts(value) if _may_matter(part)]


def _floats(value: object) -> list[torch.Tensor]:
    return [part for part in plain_parts(value) if _has_floats(part)]


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if not isinstance(value, list | tuple | dict):
        yield value
        # Such as a batch or a layer, whose tensors the code may take itself.
        if type(value).__dictoffset__ and not isinstance(value, torch.Tensor | type | ModuleType):
            yield from _leaves(getattr(value, "__dict__", ()), depth)
    elif depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item, depth - 1)
