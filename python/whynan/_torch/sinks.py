"""What only Python knows: which tensor is a loss or a weight, and when a step ends."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from whynan._core import Held, Sink, recorder, training
from whynan._optimizers import optimizer_id
from whynan._patches import never_throw
from whynan._torch.capture import Capture, frames, is_readable, operand_of, plain_parts, stacks
from whynan._torch.cuda_graphs import note_unchecked_run
from whynan._torch.frames import STEP_WRAPPER

if TYPE_CHECKING:
    from whynan._session import Session

Named = Iterable[tuple[str, Any]]

# Steps for which tensors on a GPU are taken to be the same, unless something is amiss.
_HOLDING_PERIOD = 128


class Sinks:
    def __init__(self, session: Session, capture: Capture) -> None:
        self._session = session
        self._capture = capture
        self._has_stepped = False
        self._scaler_noted = False
        self._updates = 0
        self._held: weakref.WeakKeyDictionary[object, list[Held]] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        patches = self._session.patches
        patches.replace(torch.autograd, "_engine_run_backward", self._watched_backward)
        patches.precede(torch.optim.Optimizer, "add_param_group", lambda *_, **__: training.optimizer_made())
        patches.callback(register_optimizer_step_pre_hook(never_throw(self._before_step)).remove)
        patches.callback(register_optimizer_step_post_hook(never_throw(self.after_step)).remove)
        patches.precede(torch.amp.GradScaler, "scale", self._note_scaler)
        patches.replace(torch.amp.GradScaler, "step", self._scaled_step)
        self._session.settle_hooks.append(never_throw(self._judge_modules))
        self._watch_cuda_graphs()

    def _watch_cuda_graphs(self) -> None:
        self._session.patches.precede(torch.cuda.CUDAGraph, "replay", note_unchecked_run)

    def before_compiling(self) -> None:
        pass

    def before_region(self, inputs: Sequence[Any]) -> bool:
        """Compiled code is about to run. If this returns True, `after_region` may follow."""
        return False

    def after_region(self) -> None:
        pass

    def _may_be_bad(self, tensor: torch.Tensor) -> bool:
        return _may_hold_harm()

    def judge_leaving(self, kind: Sink, op: str, tensors: Named) -> bool:
        """For tensors that leave torch. False if there was no need."""
        suspects = [(name, tensor) for name, tensor in tensors if self._may_be_bad(tensor)]
        if suspects:
            self._judge(kind, op, suspects)
        return bool(suspects)

    def _judge(self, kind: Sink, op: str, tensors: Named) -> Held:
        with torch._C.DisableTorchFunction():
            plain = ((name, part) for name, tensor in tensors for part in plain_parts(tensor))
            readable = [(name, part) for name, part in plain if is_readable(part)]
            operands = [operand_of(self._capture, tensor) for _, tensor in readable]
        return recorder.judge(kind, stacks.current(), op, operands, [name for name, _ in readable])

    def _judge_lasting(self, owner: object, judge: Callable[[], list[Held]]) -> None:
        """Gathering state is slow, and on a GPU nobody knows yet if it is suspect. So there it is held."""
        held = self._held.get(owner)
        if recorder.suspects_state():
            self._held[owner] = judge()
        elif held and all(held) and self._updates % _HOLDING_PERIOD > 1:
            for tensors in held:
                recorder.judge_again(tensors, stacks.current(), "step")
        elif recorder.defers():
            self._held[owner] = judge()

    def _watched_backward(self, original: Any) -> Any:
        before = never_throw(self._before_backward)

        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            before(roots)
            return original(roots, *args, **kwargs)

        return run_backward

    def _before_backward(self, roots: Any) -> None:
        # A backward pass inside another, as in checkpointing, starts from activations.
        if _may_hold_harm() and torch._C._current_graph_task_id() == -1:
            self._judge(Sink.LOSS, "backward", [("", root) for root in roots])
            self._session.stop_if_faulty()

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._session.may_stop:
            self._judge_gradients(optimizer)
            self._session.stop_if_faulty()

    def after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if recorder.suspects_state() or recorder.defers():
            self._judge_lasting(optimizer, lambda: self._judge_update(optimizer))
            self._judge_modules()
        self._end_step(optimizer)

    def _end_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._updates += 1
        self._count_step(optimizer)
        self._session.stop_if_faulty()

    def _judge_update(self, optimizer: torch.optim.Optimizer) -> list[Held]:
        weights = _named_weights(optimizer)
        states = [
            (f"{name}.{key}", value)
            for name, w in weights
            for key, value in optimizer.state.get(w, {}).items()
        ]
        return [self._judge(Sink.WEIGHT, "step", weights), self._judge(Sink.OPTIMIZER_STATE, "step", states)]

    def _count_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._has_stepped = True
        if not is_nested_step(optimizer):
            training.optimizer_stepped(optimizer_id(optimizer))

    def _judge_modules(self) -> None:
        def judge() -> list[Held]:
            buffers = [named for root in frames.roots() for named in root.named_buffers()]
            return [self._judge(Sink.BUFFER, "step", buffers)]

        self._judge_lasting(self, judge)

    def judge_buffers(self, buffers: Sequence[tuple[str, Any]]) -> None:
        if buffers:
            self._judge(Sink.BUFFER, "step", buffers)

    def _judge_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        if recorder.suspects_state() or recorder.defers():
            self._judge(
                Sink.GRADIENT, "step", [(name, weight.grad) for name, weight in _named_weights(optimizer)]
            )

    def _note_scaler(self, scaler: torch.amp.GradScaler, *_: Any, **__: Any) -> None:
        if not self._scaler_noted and scaler.is_enabled():
            self._scaler_noted = True
            training.scaler_found(scaler._init_scale)

    def _scaled_step(self, original: Any) -> Any:
        @never_throw
        def note_skip(scaler: Any, optimizer: torch.optim.Optimizer, step: int, updates: int) -> None:
            tensors = scaler._scale, *scaler._found_inf_per_device(optimizer).values()
            recorder.scaler_stepped(
                step, [operand_of(self._capture, part) for t in tensors for part in plain_parts(t)]
            )
            # A fused optimizer has stepped, and skipped the update by itself.
            if self._updates == updates:
                self._judge_modules()
                self._count_step(optimizer)
            self._session.stop_if_faulty()

        judge_gradients = never_throw(self._judge_gradients)

        def step(scaler: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            if not scaler.is_enabled() or torch.compiler.is_dynamo_compiling():
                return original(scaler, optimizer, *args, **kwargs)
            never_throw(self._note_scaler)(scaler)  # if `scale` was compiled
            judge_gradients(optimizer)
            before = recorder.step(), self._updates
            result = original(scaler, optimizer, *args, **kwargs)
            note_skip(scaler, optimizer, *before)
            return result

        return step


def _may_hold_harm() -> bool:
    return recorder.may_hold_non_finite() or recorder.holds_unwritten()


def _named_weights(optimizer: torch.optim.Optimizer) -> list[tuple[str, torch.Tensor]]:
    names = {id(weight): name for root in frames.roots() for name, weight in root.named_parameters()}
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    return [(names.get(id(weight), f"#{index}"), weight) for index, weight in enumerate(weights)]


def is_nested_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this is `super().step()` inside a subclass's step, whose hooks will run again."""
    if type(optimizer).__module__.startswith("torch."):
        return False
    frame = sys._getframe()
    wrappers = 0
    while frame.f_back is not None:
        frame = frame.f_back
        wrappers += frame.f_code is STEP_WRAPPER and frame.f_locals.get("self") is optimizer
    return wrappers > 1
