"""Capture through a Python dispatch mode, for machines with no compiler. It mirrors adapters/torch."""

from __future__ import annotations

import contextlib
import ctypes
import math
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from whynan import _core
from whynan._core import recorder
from whynan._patches import as_program, as_whynan, never_throw
from whynan._threads import run_on_other_threads
from whynan._torch import schema
from whynan._torch.capture import Place, device_of, is_readable, operand_of, stacks, stored_values
from whynan._torch.spelling import to_python

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_CLONE = torch.ops.aten.clone.default
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_ADVICE = ", in the Python mode; install a C++20 compiler"
Arguments = list[tuple[Any, str, Any]]  # the schema's entry, its role and its value


class _ThreadState(threading.local):
    paused = False
    is_watched = False
    next_node = 0
    first_node_of_clone: int | None = None  # if the last op was one


class PythonCapture:
    def __init__(self) -> None:
        self._thread = _ThreadState()
        self._is_watching = False
        self._before_op: Callable[[], None] | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._is_watching = True
        never_throw(run_on_other_threads)(self.update_thread)
        try:
            with self._on_this_thread():
                yield
        finally:
            self._is_watching = False

    @contextlib.contextmanager
    def _on_this_thread(self) -> Iterator[None]:
        was_watched, self._thread.is_watched = self._thread.is_watched, True
        try:
            with contextlib.nullcontext() if was_watched else _Mode(self):
                yield
        finally:
            self._thread.is_watched = was_watched

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._thread.paused = self._thread.paused, True
        try:
            yield
        finally:
            self._thread.paused = was_paused

    def watching_callback(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if torch._C._len_torch_dispatch_stack() else self._on_this_thread()

    def update_thread(self) -> None:
        """The mode stays for good, and passes ops on outside a recording."""
        if not self._is_watching or self._thread.is_watched:
            return
        modes = _get_current_dispatch_mode_stack()
        if not modes:
            self._thread.is_watched = True
            _Mode(self).__enter__()  # type: ignore[no-untyped-call]
        elif not any(isinstance(mode, _Mode) for mode in modes):
            recorder.unwatched(f"a thread that was inside a dispatch mode already{_ADVICE}", True)

    def is_watching(self) -> bool:
        modes = _get_current_dispatch_mode_stack()
        return not self._thread.paused and any(isinstance(mode, _Mode) for mode in modes)

    def run_own_op(self, op: Any, *args: Any, place: Place | None = None) -> None:
        self.call(op, args, {}, place)

    def call_before_ops(self, function: Callable[[], None] | None) -> None:
        self._before_op = function

    def judge_rounding(self, tensor: object, op: str) -> None:
        """It has no shadow, and the verdict says that no op was checked for rounding."""

    def running_node(self) -> int:
        node = torch._C._current_autograd_node()
        return 0 if node is None else int(node._sequence_nr()) % 2**40 + 1

    def storage_address(self, tensor: torch.Tensor) -> int:
        # A storage keeps its Python object, and so this attribute, for as long as it lives.
        attributes = vars(tensor.untyped_storage())
        return int((attributes.get("_whynan") or attributes.setdefault("_whynan", _core.Storage())).address)

    def call(self, func: Any, args: Any, kwargs: Any, place: Place | None = None) -> Any:
        plan = schema.plan_for(func._schema.name, func._schema.overload_name)
        if plan.gap:
            recorder.unwatched(plan.gap, True)
        if plan.op and len(plan.roles) != len(func._schema.arguments):
            recorder.unwatched("ops that were defined anew with other arguments; give each a new name", True)
            return as_program(func)(*args, **kwargs)
        if not plan.op or self._thread.paused:
            return as_program(func)(*args, **kwargs)
        if place is None and (before_op := self._before_op):
            before_op()
        arguments = _bind(func, plan, args, kwargs)
        if schema.GROUP in plan.roles:
            never_throw(self._announce_collective)(plan, arguments)
            return as_program(func)(*args, **kwargs)
        read = arguments
        inputs = self._inputs(plan, read)
        is_complete = all(inputs)
        if not is_complete:
            read = _with_stored_inputs(arguments)
            inputs = self._inputs(plan, read)
        nodes = self._nodes(func, func._schema.is_mutable and _writes_view(arguments))
        if place is not None:
            nodes = nodes[0], nodes[1], place.running_node, False
        stack = stacks.current() if place is None else place.stack
        call = _core.Call(plan.op, stack, [i for i in inputs if i], *nodes)
        if any(role == schema.WRITTEN for _, role, _ in arguments):
            call.before()
        may_move = func.namespace != "aten" or func._schema.is_mutable
        places = _places(read) if may_move else None
        try:
            result = as_program(func)(*args, **kwargs)
        except RuntimeError:
            if not may_move or places == _places(read):
                call.failed()
            raise
        if may_move and places != _places(read):
            recorder.unwatched("inputs that lost their memory while their op ran", False)
            is_complete = False
            call = _core.Call(plan.op, stacks.current(), [], *nodes)
        outputs = _outputs(func, arguments, result)[: 1 if plan.only_first_result else None]
        written = [o for value in outputs for o in self._operands(plan, value, None)]
        if not all(written):
            is_complete = False
            outputs = _map_tensors(outputs, _readable_values)
            written = [o for value in outputs for o in self._operands(plan, value, None)]
        call.after(
            [output for output in written if output],
            partial(_rerun, func, arguments) if is_complete and plan.can_rerun else None,
            partial(to_python, func, arguments) if is_complete else None,
        )
        return result

    def _announce_collective(self, plan: schema.Plan, arguments: Arguments) -> None:
        def operands(*roles: str) -> list[_core.Operand]:
            tensors = (t for _, role, given in arguments if role in roles for t in _tensors(given))
            return [operand_of(self, tensor) for tensor in tensors if is_readable(tensor)]

        given = {role: value for _, role, value in arguments}
        group = torch.distributed.ProcessGroup.unbox(given[schema.GROUP])
        inputs, outputs = operands(schema.READ, schema.WRITTEN), operands(schema.OUT, schema.WRITTEN)
        _core.Call(plan.op, stacks.current(), inputs, *self._nodes(None)).exchange(
            outputs, group.group_name, group.rank(), given.get(schema.PEER, -1), given.get(schema.TAG, 0)
        )

    def _inputs(self, plan: schema.Plan, arguments: Arguments) -> list[_core.Operand | None]:
        flags = list(plan.input_flags or bytes(len(arguments)))
        if plan.factor_argument >= 0 and arguments[plan.factor_argument][2] == 0:
            flags[0] = _core.UNREAD
        return [
            operand
            for (_, role, given), flag in zip(arguments, flags, strict=True)
            for operand in self._operands(plan, given, role, flag)
        ]

    def _operands(
        self, plan: schema.Plan, given: Any, role: str | None, flags: int = 0
    ) -> list[_core.Operand | None]:
        """Of one argument, or with no role of one output."""
        values: list[Any]
        if role is None:
            values = [tensor for tensor in _tensors(given) if not tensor._is_zerotensor()]
        else:
            values = list(_tensors(given)) if role in (schema.READ, schema.WRITTEN) else _scalars(given, role)
        operands = [self._operand(value, role, flags) for value in values]
        if plan.has_lanes and isinstance(given, list | tuple):
            return [operand and operand.in_lane(lane) for lane, operand in enumerate(operands, 1)]
        return operands

    def _operand(self, value: Any, role: str | None, flags: int) -> _core.Operand | None:
        if not isinstance(value, torch.Tensor):
            return _core.Operand.scalar(value)
        if value._is_zerotensor():
            return _core.Operand.scalar(0)
        if is_readable(value):
            return operand_of(self, value, flags | (_core.WRITTEN if role == schema.WRITTEN else 0))
        return None

    def _nodes(self, func: Any, writes_view: bool = False) -> tuple[int, int, int, bool]:
        # Autograd is above this mode: it has made the op's node already. Python cannot see a node's thread.
        first, end = self._thread.next_node, torch._C._autograd._get_sequence_nr()
        of_clone = self._thread.first_node_of_clone
        self._thread.first_node_of_clone = first if func is _CLONE else None
        # Autograd may make the node of an op in place and then a clone, which has taken both nodes.
        if of_clone is not None and first == end and end - of_clone > 1 and func and func._schema.is_mutable:
            first = of_clone
        if writes_view and end > first:
            end += 1  # its derivative runs in one more node, which autograd makes once it is done
        self._thread.next_node = end
        return first + 1, end + 1, self.running_node(), end != first


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, capture: PythonCapture) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._capture = capture

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import all of torch.compile

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would run eagerly

    @as_whynan
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.HigherOrderOperator):
            recorder.unwatched(f"ops inside {func.__name__}{_ADVICE}", True)
            return as_program(func)(*args, **kwargs)
        if not recorder.is_recording() or _is_view(func) or torch._C._get_dispatch_mode(_FAKE) is not None:
            return as_program(func)(*args, **kwargs)
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # the subclass takes over, and its ops on plain tensors come back here
        if _is_made_of_ops(func) and (keys := _keys_to_take_apart(func, list(_tensors(args)))):
            with self:
                return as_program(func.redispatch)(keys, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self._capture.call(func, args, kwargs)


@cache
def _is_view(func: Any) -> bool:
    if schema.neutral_name(func._schema.name) == "input" or _is_made_of_ops(func):
        return False
    return bool(
        func.is_view or torch.Tag.inplace_view in func.tags or func._schema.name == "aten::_unsafe_view"
    )


@cache
def _is_made_of_ops(func: Any) -> bool:
    if func.namespace in ("fsdp", "_c10d_functional"):
        return True
    if func.namespace != "aten" or not torch._C._dispatch_has_kernel(func.name()):
        return False
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return "_foreach_" in func.name() or (has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU))


def _keys_to_take_apart(func: Any, tensors: list[torch.Tensor]) -> torch._C.DispatchKeySet | None:
    if not tensors or not all(is_readable(tensor) for tensor in tensors):
        return None
    if "_foreach_" in func.name():
        return None if any(device_of(tensor) for tensor in tensors) else _CPU
    if not any(tensor.is_cuda for tensor in tensors):
        return _CPU
    has_own = torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), torch._C.DispatchKey.CUDA)
    return None if has_own else _CUDA


def _readable_values(tensor: torch.Tensor) -> torch.Tensor:
    """See adapters/torch/layouts.h. One that cannot be read is given back, and counted if it has values."""
    if (
        is_readable(tensor)
        or tensor.is_meta
        or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    ):
        return tensor
    if not tensor.is_cpu and not tensor.is_cuda:
        recorder.unwatched(f"tensors on {tensor.device.type}", True)
    elif tensor.is_mkldnn:
        recorder.unwatched(f"mkldnn tensors{_ADVICE}", True)
    elif tensor.is_quantized:
        return tensor.int_repr()
    return stored_values(tensor)


def _with_stored_inputs(arguments: Arguments) -> Arguments:
    # A rank that no output has, so that lineage does not pair stored values with an output's by their places.
    rank = 2 + max((tensor.dim() for _, _, given in arguments for tensor in _tensors(given)), default=0)

    def read(tensor: torch.Tensor) -> torch.Tensor:
        values = _readable_values(tensor)
        return tensor if values is tensor else values[(None,) * (rank - values.dim())]

    return [
        (entry, role, _map_tensors(given, read) if role in (schema.READ, schema.WRITTEN) else given)
        for entry, role, given in arguments
    ]


def _bind(func: Any, plan: schema.Plan, args: Any, kwargs: Any) -> Arguments:
    entries = func._schema.arguments
    values = [*args, *(kwargs.get(entry.name, entry.default_value) for entry in entries[len(args) :])]
    statistics = (
        schema.WRITTEN if plan.training_argument >= 0 and values[plan.training_argument] else schema.READ
    )
    roles = plan.roles.replace(schema.STATISTICS, statistics)
    # Python has turned torch's wrapped numbers back into plain ones.
    return [
        (entry, schema.SCALAR if role == schema.READ and isinstance(value, int | float) else role, value)
        for entry, role, value in zip(entries, roles, values, strict=True)
    ]


def _writes_view(arguments: Arguments) -> bool:
    """In a way that autograd records."""
    written = (t for _, role, given in arguments if role == schema.WRITTEN for t in _tensors(given))
    return torch.is_grad_enabled() and any(t._is_view() and t.requires_grad for t in written)


def _places(arguments: Arguments) -> list[object]:
    """Where the inputs lie. An op may resize one, or replace its memory."""
    inputs = (
        t for _, role, given in arguments if role in (schema.READ, schema.WRITTEN) for t in _tensors(given)
    )
    return [(t.data_ptr(), t.shape, t.untyped_storage().nbytes()) for t in inputs if is_readable(t)]


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _scalars(value: Any, role: str) -> list[float]:
    if role == schema.SCALARS:
        return [float(item.real) for item in value]
    is_operand = isinstance(value, int | float) and (
        role == schema.SCALAR or (role == schema.OPTION and not math.isfinite(value))
    )
    return [float(value)] if is_operand else []


def _outputs(func: Any, arguments: Arguments, result: Any) -> list[Any]:
    returns = func._schema.returns
    results = zip(returns, result if len(returns) > 1 else [result], strict=False)
    fresh = [value for entry, value in results if entry.alias_info is None or not entry.alias_info.is_write]
    return fresh + [value for _, role, value in arguments if role in (schema.WRITTEN, schema.OUT)]


def _map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [_map_tensors(item, change) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def _doubles(address: int, count: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_double * count).from_address(address), dtype=torch.float64)


def _rerun(
    func: Any, arguments: Arguments, stand_ins: list[int], output: int, result: int, count: int
) -> bool:
    addresses = iter(stand_ins)

    def stand_in(role: str, tensor: torch.Tensor) -> torch.Tensor:
        if role in (schema.READ, schema.WRITTEN) and (address := next(addresses)):
            return _doubles(address, tensor.numel()).view(tensor.shape)
        return tensor.to(
            torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=role != schema.READ
        )

    try:
        changed = []
        for entry, role, value in arguments:
            for _ in _scalars(value, role):
                next(addresses)
            is_float_type = isinstance(value, torch.dtype) and value.is_floating_point
            changed.append(
                (
                    entry,
                    role,
                    torch.float64 if is_float_type else _map_tensors(value, partial(stand_in, role)),
                )
            )
        positional = [value for entry, _, value in changed if not entry.kwarg_only]
        returned = func(*positional, **{entry.name: value for entry, _, value in changed if entry.kwarg_only})
        _doubles(result, count).copy_(
            list(_tensors(_outputs(func, changed, returned)))[output].reshape(count)
        )
    except Exception:
        return False
    return True
