"""Probes for the custom ops in a region's backward graph.

AOTAutograd makes that graph, which can have no more outputs. So an op is probed as it is called.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from whynan._patches import Patches, never_throw
from whynan._torch.compiled.graphs import is_call_of_unknown_code, name_of, nodes_of
from whynan._torch.compiled.probes import can_measure, measure
from whynan._torch.kernels.own_ops import Unseen

# The compiler's own ops, which pass values on.
_OF_COMPILER = ("inductor", "rngprims", "streams")
# A formula that the program wrote may skip or erase a value by these.
_TESTS = ("isnan", "isinf", "isfinite", "nan_to_num")


class Derivative:
    """What could hide harm in the backward graph of one of AOTAutograd's functions."""

    def __init__(self, function: Any) -> None:
        self.ops: dict[OpOverload, bool] = {}  # whether it may read the tensors that it writes
        self.lacks_probes = False
        try:
            kept = function._lazy_backward_info
            nodes = nodes_of(kept.bw_module if hasattr(kept, "bw_module") else kept.bw_module_fn())
        except Exception:  # a graph from the cache cannot always be read back
            self.lacks_probes = True
            return
        for node in (node for node in nodes if node.op == "call_function"):
            # An op that writes, or has an effect, is an argument of a wrapper.
            ops = [op for op in (node.target, *node.args) if isinstance(op, OpOverload)]
            if name_of(node.target) in _TESTS or (is_call_of_unknown_code(node.target) and not ops):
                self.lacks_probes = True
            for op in ops:
                if is_call_of_unknown_code(op) and op.namespace not in _OF_COMPILER:
                    bases = node.kwargs.get("_all_bases")
                    is_new = isinstance(bases, list | tuple) and all(map(_is_unwritten, bases))
                    self.ops[op] = self.ops.get(op, False) or not is_new

    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        """Around the graph's kernels. `take_probes` then has the outcome."""
        this = _Pass(self.ops)
        outer, _thread.running = _thread.running, this
        try:
            with _hook.installed():
                yield
        finally:
            _thread.running, _thread.ended = outer, this
        # A CUDA graph or a C++ wrapper calls an op with no Python.
        self.lacks_probes = self.lacks_probes or this.has_missed or len(this.seen) < len(self.ops)


def take_probes() -> list[torch.Tensor]:
    """Of this thread's last backward pass, one for each device."""
    ended, _thread.ended = _thread.ended, None
    with Unseen():
        return [torch.stack(sums) for sums in ended.sums.values()] if ended else []


def _is_unwritten(node: Any) -> bool:
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    return "empty" in name_of(node.target).split("_")


class _Pass:
    def __init__(self, ops: dict[OpOverload, bool]) -> None:
        self.ops = ops
        self.seen: set[OpOverload] = set()
        self.has_missed = False
        self.sums: dict[torch.device, list[torch.Tensor]] = {}

    def probe(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch._guards.TracingContext.try_get() is not None:
            return  # the first pass compiles the graph
        self.seen.add(op)
        arguments = op._schema.arguments
        given = {**dict(zip((argument.name for argument in arguments), args, strict=False)), **kwargs}
        read = [given.get(a.name) for a in arguments if self.ops[op] or not a.is_write]
        with Unseen():
            for tensor in tree_leaves(read):
                if not isinstance(tensor, torch.Tensor) or isinstance(tensor, FakeTensor):
                    continue
                if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
                    self.has_missed = True
                elif can_measure(tensor):
                    self.sums.setdefault(tensor.device, []).append(measure(tensor, tensor.dtype, False))
                elif tensor.is_floating_point() or tensor.is_complex():
                    self.has_missed = True


class _Thread(threading.local):
    running: _Pass | None = None
    ended: _Pass | None = None


class _Hook:
    """In place only while such a graph runs on some thread, since it slows every call through `torch.ops`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._patches = Patches()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._patches.replace(OpOverload, "__call__", _calling)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._patches.close()


def _calling(original: Any) -> Any:
    def call(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        running = _thread.running
        if running is not None and op in running.ops:
            _probe(running, op, args, kwargs)
        return original(op, *args, **kwargs)

    return call


_thread = _Thread()
_hook = _Hook()
_probe = never_throw(_Pass.probe)
