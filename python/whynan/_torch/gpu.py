"""The default level. Once the program uses a GPU, the ops there go to the sentinel's tape."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import optim

from whynan._core import Sink, recorder
from whynan._patches import never_throw
from whynan._torch.capture import Capture
from whynan._torch.cuda_graphs import CudaGraphs, Graph
from whynan._torch.sentinel import SentinelSinks
from whynan._torch.sinks import Sinks

if TYPE_CHECKING:
    from whynan._session import Session

_LOST_UPDATE = (
    "an update on a GPU that gave non-finite values, which were gone when it was read; run with --level full"
)


class GpuSinks(SentinelSinks):
    """Waits for the GPU at the end of a backward pass, and checks the loss and the last update only then."""

    def __init__(self, session: Session, capture: Capture, adapter: ModuleType) -> None:
        super().__init__(session, capture, adapter)
        self._may_start = True
        self._process: int | None = None  # that tapes; its forks cannot use its GPU
        self._flagged_roots: Any = None
        self._graphs = CudaGraphs(self, capture, adapter)
        self._unchecked_updates: weakref.WeakKeyDictionary[optim.Optimizer, Any] = weakref.WeakKeyDictionary()

    @property
    def _is_on(self) -> bool:
        return self._process is not None and self._process == os.getpid()

    def _start(self) -> None:
        self._session.patches.callback(self._stop)
        self._session.patches.precede(torch.cuda, "empty_cache", self._let_go)
        # Asking whether there is a GPU would start CUDA, which does not survive a fork.
        torch.cuda._lazy_call(never_throw(self._start_taping))  # type: ignore[no-untyped-call]

    def _before_resize(self, storage: torch.UntypedStorage, size: int) -> None:
        if not self._adapter.is_thread_paused() and storage.is_cuda and size < storage.nbytes():
            self.disable("sharded tensors")

    def _start_taping(self) -> None:
        if self._may_start:
            self._process = os.getpid()
            self._adapter.start_sentinel(torch.Tensor, True, True)

    def _let_go(self) -> None:
        if self._is_on and self._graphs.capturing is None:
            self._adapter.settle()
            self._adapter.skip_checks_if_due()

    def _stop(self) -> None:
        self._may_start = False
        if self._is_on:
            self._process = None
            self._adapter.start_sentinel(torch.Tensor, False, False)

    def disable(self, why: str) -> None:
        self._may_start = False
        if self._is_on:
            self._check_updates()
            self._process = None
            super().disable(why)

    def _watch_cuda_graphs(self) -> None:
        self._graphs.install(self._session.patches)

    def can_tape(self) -> bool:
        # Inductor captures graphs of its own, while the thread is not watched.
        return self._is_on and not self._adapter.is_thread_paused()

    def before_region(self, inputs: Sequence[Any]) -> bool:
        if self._graphs.capturing is not None:
            self.disable("compiled code in a CUDA graph")
        return self._is_on and bool(self._adapter.settle())  # which checks all that the tape has left alive

    def graph_ran(self, graph: Graph, was_replayed: bool) -> None:
        if was_replayed and graph.losses:
            self._judge(Sink.LOSS, "backward", [("", loss) for loss in graph.losses])
        for optimizer in graph.optimizers:
            if was_replayed:
                self._judge_update(optimizer)
            self._end_step(optimizer)
        self._adapter.skip_checks_if_due()

    def _may_be_bad(self, tensor: torch.Tensor) -> bool:
        if self._is_on and isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
            return super()._may_be_bad(tensor)
        return Sinks._may_be_bad(self, tensor)

    def _before_backward(self, roots: Any) -> None:
        if not self._is_on:
            Sinks._before_backward(self, roots)
        elif self._graphs.capturing is not None:
            # A graphed callable's backward pass starts from its outputs.
            self._graphs.capturing.losses += [root.detach() for root in roots if root.numel() == 1]
        elif torch._C._current_graph_task_id() == -1 and self._adapter.flag_roots(roots):
            self._flagged_roots = roots
        else:
            super()._before_backward(roots)

    def _after_backward(self, gradients: Any, retains_graph: bool, creates_graph: bool) -> None:
        if self._process is None and self._flagged_roots is None:
            return
        if torch._C._current_graph_task_id() != -1 or self._graphs.capturing is not None:
            return
        if self._is_on:
            super()._after_backward(gradients, retains_graph, creates_graph)
            self._check_updates()
        roots, self._flagged_roots = self._flagged_roots, None
        if roots is not None:
            self._judge(Sink.LOSS, "backward", [("", root) for root in roots])
            self._session.stop_if_faulty()

    def _before_step(self, optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not self._is_on:
            Sinks._before_step(self, optimizer)
        elif self._graphs.capturing is None:
            super()._before_step(optimizer, args, kwargs)

    def after_step(self, optimizer: optim.Optimizer, *_: Any) -> None:
        if self._graphs.capturing is None:
            super().after_step(optimizer)
        else:
            self._graphs.capturing.optimizers.append(optimizer)

    def _check_update(self, optimizer: optim.Optimizer, weights: list[list[torch.Tensor]]) -> None:
        self._unchecked_updates[optimizer] = weights
        self._adapter.flag_update(weights, self._state_to_check(optimizer))

    def _check_updates(self) -> None:
        updates = list(self._unchecked_updates.items())
        self._unchecked_updates.clear()
        if self._adapter.were_updates_sound():
            return
        found = [self._judge_if_bad(optimizer, weights, optimizer.state) for optimizer, weights in updates]
        if not any(found):
            recorder.unwatched(_LOST_UPDATE, True)

    def _end_step(self, optimizer: optim.Optimizer) -> None:
        if self._is_on:
            super()._end_step(optimizer)
        else:
            Sinks._end_step(self, optimizer)

    def _settle(self) -> None:
        if self._is_on:
            super()._settle()
            self._check_updates()
