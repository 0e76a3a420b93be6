"""The level `sentinel`: tells the adapter where passes and updates begin and end."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import optim

from whynan._core import Sink, recorder
from whynan._patches import never_throw
from whynan._torch.capture import Capture
from whynan._torch.sinks import Sinks

if TYPE_CHECKING:
    from whynan._session import Session

# With moderate gradients and an epsilon, these cannot make a value that is not finite.
_ORDINARY = {optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam}
_ORDINARY |= {optim.RMSprop, optim.Adagrad, optim.Adadelta}
_LARGEST_RATE = 1e6
_LEAST_EPSILON = 1e-20
# Their state is twice the size of the weights, and a NaN in it reaches those in the same update.
_STATE_PERIOD = 8


class SentinelSinks(Sinks):
    """Checks each sink before it is judged, so that a bad one gets its origins from a replay."""

    def __init__(self, session: Session, capture: Capture, adapter: ModuleType) -> None:
        super().__init__(session, capture)
        self._adapter = adapter
        self._unwatched_weights: list[list[torch.Tensor]] | None = None  # of the update that is running
        self._is_in_update = False
        self._compiles_updates = False

    def install(self) -> None:
        self._session.settle_hooks.append(never_throw(self._settle))
        super().install()
        self._session.patches.precede(torch.UntypedStorage, "resize_", self._before_resize)
        self._start()

    def _before_resize(self, storage: torch.UntypedStorage, size: int) -> None:
        # FSDP frees each layer's weights in this way, and a replay needs them.
        if not self._adapter.is_thread_paused() and size < storage.nbytes():
            self._adapter.cut_tape()

    def _watch_cuda_graphs(self) -> None:
        super()._watch_cuda_graphs()
        self._session.patches.precede(
            torch.cuda.CUDAGraph, "capture_begin", lambda *_, **__: self.disable("CUDA graphs")
        )

    def _start(self) -> None:
        self._adapter.start_sentinel(torch.Tensor, True, False)
        self._session.patches.callback(self._adapter.start_sentinel, torch.Tensor, False, False)

    def disable(self, why: str) -> None:
        """From now on every op is watched."""
        self._adapter.disable(why)

    def before_compiling(self) -> None:
        # Its guards remember whether the thread is watched, so to hide an update would compile it again.
        self._compiles_updates = self._compiles_updates or self._is_in_update

    def before_region(self, inputs: Sequence[Any]) -> bool:
        """A region is not taped, so its inputs need their origins first."""
        made = [value for value in inputs if type(value) is torch.Tensor and value.is_cpu]
        return bool(self._adapter.check(made) and self._adapter.settle())

    def after_region(self) -> None:
        self._adapter.skip_checks_if_due()

    def _may_be_bad(self, tensor: torch.Tensor) -> bool:
        return not self._adapter.check(tensor) or super()._may_be_bad(tensor)

    def _before_backward(self, roots: Any) -> None:
        if torch._C._current_graph_task_id() != -1:
            return
        if self._adapter.before_backward(roots):
            super()._before_backward(roots)
        else:
            self._judge(Sink.LOSS, "backward", [("", root) for root in roots])
            self._session.stop_if_faulty()

    def _after_backward(self, gradients: Any, retains_graph: bool, creates_graph: bool) -> None:
        if torch._C._current_graph_task_id() == -1:
            # Without an optimizer, nothing else would end the tape before the update.
            keeps_graph = creates_graph or (retains_graph and self._has_stepped)
            self._adapter.after_backward(gradients, bool(keeps_graph))

    def _watched_backward(self, original: Any) -> Any:
        before, after = never_throw(self._before_backward), never_throw(self._after_backward)

        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if self._adapter.is_thread_paused():
                return original(roots, *args, **kwargs)
            before(roots)
            gradients = original(roots, *args, **kwargs)
            after(gradients, *args[1:3])
            return gradients

        return run_backward

    def _before_step(self, optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
        has_closure = (len(args) > 1 and args[1] is not None) or kwargs.get("closure") is not None
        is_ordinary = not has_closure and not self._compiles_updates and _is_ordinary(optimizer)
        self._is_in_update = True
        weights = [group["params"] for group in optimizer.param_groups]
        self._unwatched_weights = weights if self._adapter.before_update(weights, is_ordinary) else None
        if self._unwatched_weights is None:
            super()._before_step(optimizer)

    def after_step(self, optimizer: optim.Optimizer, *_: Any) -> None:
        weights, self._unwatched_weights = self._unwatched_weights, None
        self._is_in_update = False
        if weights is None:
            super().after_step(optimizer)
            return
        self._check_update(optimizer, weights)
        self._end_step(optimizer)

    def _check_update(self, optimizer: optim.Optimizer, weights: list[list[torch.Tensor]]) -> None:
        self._judge_if_bad(optimizer, weights, self._state_to_check(optimizer))

    def _state_to_check(self, optimizer: optim.Optimizer) -> object:
        return optimizer.state if self._updates % _STATE_PERIOD == 0 else None

    def _judge_if_bad(
        self, optimizer: optim.Optimizer, weights: list[list[torch.Tensor]], state: object
    ) -> bool:
        if self._adapter.after_update(weights, state):
            return False
        self._adapter.after_update(None, optimizer.state)
        self._judge_update(optimizer)
        return True

    def _end_step(self, optimizer: optim.Optimizer) -> None:
        super()._end_step(optimizer)
        self._adapter.skip_checks_if_due()

    def _settle(self) -> None:
        # The program may have tested a value in a way that no sink shows, and raised.
        if isinstance(sys.exc_info()[1] or getattr(sys, "last_value", None), Exception):
            self._adapter.wake()
            recorder.crashed()
        self._adapter.settle()


def _is_ordinary(optimizer: optim.Optimizer) -> bool:
    if (
        type(optimizer) not in _ORDINARY
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
    ):
        return False
    for group in optimizer.param_groups:
        rate = group["lr"]
        if not (
            isinstance(rate, (int, float))
            and abs(rate) < _LARGEST_RATE
            and group.get("eps", 1) > _LEAST_EPSILON
        ):
            return False
        numbers = (n for value in group.values() for n in (value if isinstance(value, tuple) else [value]))
        if not all(abs(number) < _LARGEST_RATE for number in numbers if isinstance(number, float)):
            return False
        if group.get("centered") or group.get("differentiable"):
            return False
    return True
