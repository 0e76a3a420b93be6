"""Reports each launch of a Triton kernel as one op, which a replay can run again on other tensors."""

from __future__ import annotations

import copy
import itertools
import math
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from whynan import _core
from whynan._core import recorder
from whynan._patches import Patches, as_program, never_throw
from whynan._torch.capture import Capture, is_readable
from whynan._torch.kernels.foreign_calls import ForeignCalls
from whynan._torch.kernels.own_ops import Operands, Unseen, launch_op
from whynan._torch.kernels.triton_ir import READ, WRITE, Accesses, accesses_of
from whynan._torch.kernels.triton_language import language

# A launcher takes the grid, the stream, the function, two kinds of metadata and two hooks, and then these.
_FIRST_ARGUMENT = 9
_MAX_LAUNCHES = 8192
Tensors = Sequence[torch.Tensor]


class _Pointer(NamedTuple):
    """Stands for a tensor among a kernel's arguments."""

    operand: int
    offset: int  # from that of the operand
    shape: torch.Size
    strides: tuple[int, ...]


class _Holder(NamedTuple):
    """Stands for a tensor descriptor, or a tensor that is given another type."""

    kind: type
    fields: tuple[tuple[str, Any], ...]


class Launch(NamedTuple):
    """All of a launch but its tensors."""

    kernel: _Kernel
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    order: tuple[int, ...]  # for the op's reads, updates and outs in turn: which operand each is

    def arguments_on(self, tensors: Tensors) -> list[Any]:
        operands = dict(zip(self.order, tensors, strict=True))

        def fill(value: Any) -> Any:
            if type(value) is _Pointer:
                operand = operands[value.operand]
                return operand.as_strided(value.shape, value.strides, operand.storage_offset() + value.offset)
            if type(value) is _Holder:
                holder: Any = object.__new__(value.kind)
                vars(holder).update({name: fill(field) for name, field in value.fields})
                return holder
            return _like(value, map(fill, value)) if isinstance(value, tuple) else value

        return [fill(argument) for argument in self.arguments]


class _Running(threading.local):
    launch: Callable[[], None] | None = None  # the program's own, while its op is on the way to `_perform`
    may_wait = False  # for the device, as a replay always may


_running = _Running()
_ids = itertools.count()
_recent: OrderedDict[Any, int] = OrderedDict()
_launches: dict[int, Launch] = {}
_remembering = threading.Lock()


def _remember(launch: Launch) -> int:
    key: Any = launch
    try:
        hash(key)
    except TypeError:
        key = launch._replace(arguments=(repr(launch.arguments),))
    with _remembering:
        if (known := _recent.get(key)) is not None:
            _recent.move_to_end(key)
            return known
        number = _recent[key] = next(_ids)
        _launches[number] = launch
        if len(_recent) > _MAX_LAUNCHES:
            del _launches[_recent.popitem(last=False)[1]]
        return number


def _perform(number: int, reads: Tensors, updates: Tensors, outs: Tensors, _: float | None) -> None:
    """The kernel of each launch's op."""
    own, _running.launch = _running.launch, None
    if own is not None and not _running.may_wait:
        return own()
    launch = _launches[number]
    with Unseen():
        earlier: list[torch.Tensor] = []
        _save(updates, earlier)
        if own is not None:
            own()
        else:
            launch.kernel.launch_again(launch, [*reads, *updates, *outs])
        _explain(launch, reads, earlier, updates, outs)


@never_throw
def _save(updates: Tensors, earlier: list[torch.Tensor]) -> None:
    from whynan._torch.kernels.triton_replay import save

    earlier += save(updates)


@never_throw
def _explain(launch: Launch, reads: Tensors, earlier: Tensors, updates: Tensors, outs: Tensors) -> None:
    from whynan._torch.kernels.triton_replay import explain

    explain(launch, reads, earlier, updates, outs)


def _like(sequence: tuple[Any, ...], items: Iterator[Any]) -> tuple[Any, ...]:
    return type(sequence)(*items) if hasattr(sequence, "_fields") else tuple(items)


def _pointers_in(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple):
            yield from _pointers_in(value)
        elif _is_holder(value):
            yield value.base
        elif hasattr(value, "data_ptr"):
            yield value


def _is_holder(value: object) -> bool:
    return type(value) not in (int, float) and isinstance(getattr(value, "base", None), torch.Tensor)


class _Kernel:
    """One compiled form of a function."""

    def __init__(self, compiled: Any, launcher: Callable[..., None]) -> None:
        self.function = getattr(compiled.src, "fn", None)
        self.name = getattr(self.function, "__name__", compiled.name)
        self.launcher = launcher
        self.compiled = compiled
        self.accesses: Accesses | None = accesses_of(compiled.asm.get("ttir", ""))
        self.wasted_runs = 0  # of the interpreter, which found nothing to blame

    def launch_again(self, launch: Launch, tensors: Tensors) -> None:
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream().cuda_stream
            code = self.compiled.function, self.compiled.packed_metadata
            self.launcher(*launch.grid, stream, *code, None, None, None, *launch.arguments_on(tensors))

    def describe(self, given: Sequence[Any]) -> tuple[Any, ...] | None:
        """The arguments of the op, or None for a launch that cannot be repeated. For use while `Unseen`."""
        arguments = given[_FIRST_ARGUMENT:]
        pointers = list(_pointers_in(arguments))
        if self.accesses is None or not self.accesses.is_repeatable:
            return None
        if not all(isinstance(tensor, torch.Tensor) and is_readable(tensor) for tensor in pointers):
            return None
        known = self.accesses.modes
        operands, places, modes = Operands(), {}, [0] * len(pointers)
        for index, tensor in enumerate(pointers):
            place = places[id(tensor)] = operands.add(tensor)
            modes[place] |= known[index] if len(known) == len(pointers) else READ | WRITE

        def strip(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                place = places.get(id(value))
                if place is None:
                    return None  # a holder's alias of its base
                offset = int(value.storage_offset() - operands.tensors[place].storage_offset())
                return _Pointer(place, offset, value.shape, value.stride())
            if _is_holder(value):
                return _Holder(type(value), tuple((k, copy.copy(strip(v))) for k, v in vars(value).items()))
            return _like(value, map(strip, value)) if isinstance(value, tuple) else value

        groups = [
            [place for place in range(len(operands.tensors)) if (modes[place] or READ) == mode]
            for mode in (READ, READ | WRITE, WRITE)
        ]
        launch = Launch(self, tuple(given[:3]), tuple(map(strip, arguments)), tuple(itertools.chain(*groups)))
        numbers = (value for value in arguments if type(value) is float and not math.isfinite(value))
        tensors = ([operands.tensors[place] for place in group] for group in groups)
        return _remember(launch), *tensors, next(numbers, None)


def watch_launches(patches: Patches, capture: Capture, calls: ForeignCalls, may_wait: bool) -> None:
    """Every launch takes its launcher from `CompiledKernel.run`, once the kernel's IR is known."""
    owner = getattr(sys.modules.get("triton.compiler"), "CompiledKernel", None)
    if owner is None:
        return  # a stand-in for Triton, as some libraries make where it is missing
    language.watch_compiler(patches)
    original = vars(owner).get("run")  # older versions keep it in each kernel

    def launcher_of(compiled: Any) -> Any:
        launcher = vars(compiled)["run"] if original is None else as_program(original.fget)(compiled)
        if not capture.is_watching():
            return launcher
        return _core.in_place_of(launcher, partial(launch, compiled, launcher), None, False)

    @never_throw
    def prepare(compiled: Any, launcher: Any, given: Sequence[Any], call: list[Any]) -> None:
        if "_whynan" not in vars(compiled):
            compiled._whynan = _Kernel(compiled, launcher)
        with Unseen():
            kernel = compiled._whynan
            if arguments := kernel.describe(given):
                call += launch_op(kernel.name, kernel.accesses.may_lose_nan, _perform), *arguments

    def launch(compiled: Any, launcher: Any, *given: Any) -> None:
        run = partial(as_program(launcher), *given)
        if not capture.is_watching() or 0 in given[:3]:
            run()
            return
        call: list[Any] = []
        prepare(compiled, launcher, given, call)
        if not call:
            run()
            calls.note_kernel(compiled.name, list(_pointers_in(given[_FIRST_ARGUMENT:])))
            return
        _running.launch, _running.may_wait = run, may_wait or recorder.copies_operands()
        try:
            with Unseen(is_watched=True):
                capture.run_own_op(*call)
        finally:
            _running.launch = None

    def store(compiled: Any, launcher: Any) -> None:
        vars(compiled)["run"] = launcher

    owner.run = property(_core.as_whynan(launcher_of), store if original is None else original.fset)
    patches.callback(
        partial(delattr, owner, "run") if original is None else partial(setattr, owner, "run", original)
    )
