"""Reports losses, and samples of weights and gradients, to training/training_health.h."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from whynan import _core
from whynan._core import recorder
from whynan._patches import never_throw
from whynan._torch.capture import Capture, dtype_of, stacks
from whynan._torch.sinks import is_nested_step
from whynan._torch.training.parameters import Parameters
from whynan._torch.training.rows import try_rows
from whynan._torch.training.samples import ARRAYS, Sample, local_part, number_in
from whynan._torch.training.survey import Survey

if TYPE_CHECKING:
    from whynan._session import Session

_NO_ARRAYS = [0] * ARRAYS


@dataclass
class _Watched:
    id: int
    optimizer: weakref.ref[Optimizer]
    step: int = 0
    is_stepping: bool = False
    sample: Sample | None = None
    usual_passes: int = 1  # in a step
    ids: dict[int, int] = field(default_factory=dict)  # of its parameters, by their addresses


class Training:
    def __init__(self, session: Session, capture: Capture) -> None:
        self._session = session
        self._capture = capture
        self._health = _core.TrainingHealth()
        self._parameters = Parameters()
        self._survey = Survey(self._health, self._parameters, capture)
        self._watched: dict[int, _Watched] = {}  # by the optimizer's address
        self._freed: list[int] = []  # reported later, since the collector may run inside any call
        self._ids = itertools.count(1)
        self._judged: _Watched | None = None  # the last optimizer to step after a backward pass
        self._passes = 0  # backward passes since the last step
        self._scaled: tuple[torch.Tensor, torch.amp.GradScaler] | None = None
        self._takes_samples = "WHYNAN_NO_SAMPLES" not in os.environ

    def install(self) -> None:
        patches = self._session.patches
        self._parameters.install(patches)
        patches.replace(torch.autograd, "_engine_run_backward", self._watched_backward)
        patches.precede(Optimizer, "add_param_group", self._note_group)
        patches.callback(register_optimizer_step_pre_hook(never_throw(self._before_step)).remove)
        patches.callback(register_optimizer_step_post_hook(never_throw(self._after_step)).remove)
        patches.precede(torch.amp.GradScaler, "scale", self._note_scaling)
        patches.precede(torch.amp.GradScaler, "update", lambda *_, **__: self._end_passes())
        self._session.settle_hooks.append(never_throw(self._settle))

    def _watch(self, optimizer: Optimizer) -> _Watched:
        while self._freed:
            self._health.optimizer_freed(self._freed.pop())
        key = id(optimizer)
        if key not in self._watched:
            reference = weakref.ref(optimizer, lambda _: self._freed.append(self._watched.pop(key).id))
            self._watched[key] = _Watched(next(self._ids), reference)
        return self._watched[key]

    def _optimizers(self) -> list[Optimizer]:
        return [alive for one in list(self._watched.values()) if (alive := one.optimizer()) is not None]

    def _note_group(self, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        self._watch(optimizer)
        self._health.optimizer_changed()

    def _note_scaling(self, scaler: torch.amp.GradScaler, outputs: Any) -> None:
        if scaler.is_enabled() and isinstance(outputs, torch.Tensor) and outputs.numel() == 1:
            self._scaled = outputs, scaler

    def _watched_backward(self, original: Any) -> Any:
        before = never_throw(self._before_backward)

        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            # `autograd.grad` leaves no gradients, and a pass inside another starts from activations.
            if not kwargs.get("accumulate_grad") or torch._C._current_graph_task_id() != -1:
                return original(roots, *args, **kwargs)
            afterwards: list[Callable[[], None]] = []
            before(roots, afterwards)
            gradients = original(roots, *args, **kwargs)
            for work in afterwards:
                never_throw(work)()
            return gradients

        return run_backward

    def _before_backward(self, roots: Any, afterwards: list[Callable[[], None]]) -> None:
        scaled, self._scaled = self._scaled, None
        if len(roots) != 1 or not isinstance(roots[0], torch.Tensor):
            return
        root = roots[0]
        given = scaled[0] if scaled else root
        loss = given if type(given) is torch.Tensor else local_part(given)
        if loss is None or loss.numel() != 1 or not (loss.is_cpu or _can_wait_for(loss)):
            return
        if self._health.begin_pass() and self._takes_samples:
            self._survey.take(self._optimizers(), root, _site("backward"))
        judged = self._judged
        self._passes += 1
        scaler = scaled[1] if scaled else None
        if loss.is_cpu:
            number = _core.number_at(torch._C.TensorBase.data_ptr(loss), dtype_of(loss.dtype))
            if self._add_loss(number, scaler):
                afterwards += try_rows(root, self._health, self._capture)
        else:
            # To wait before the backward pass would leave the GPU idle.
            afterwards.append(lambda: self._add_late_loss(loss, scaler))
        if judged is None or (loss.is_cpu and not self._wants_sample(judged)):
            return
        if self._passes == 1 and (sample := self._sample_for(judged)):
            sample.take_stale()
        if self._passes >= judged.usual_passes:
            afterwards.append(lambda: self._take_gradients(judged))

    def _add_loss(self, number: float, scaler: torch.amp.GradScaler | None) -> bool:
        is_sampled = self._judged is None or self._wants_sample(self._judged)
        scale = 1.0
        if scaler is not None and scaler._scale is not None and (is_sampled or scaler._scale.is_cpu):
            scale = number_in(self._capture, scaler._scale)
        return self._health.add_loss(
            number, scale, _site("backward") if is_sampled and self._passes == 1 else 0
        )

    def _add_late_loss(self, loss: torch.Tensor, scaler: torch.amp.GradScaler | None) -> None:
        self._add_loss(number_in(self._capture, loss), scaler)

    def _wants_sample(self, watched: _Watched) -> bool:
        return self._takes_samples and self._health.wants_sample(watched.id)

    def _sample_for(self, watched: _Watched) -> Sample | None:
        optimizer = watched.optimizer()
        if watched.sample is None and optimizer is not None and self._wants_sample(watched):
            watched.sample = Sample(optimizer, self._capture)
            # A closure takes its gradient inside the step, before any weight has moved.
            if watched.is_stepping:
                watched.sample.take_before()
        return watched.sample

    def _take_gradients(self, watched: _Watched) -> None:
        if sample := self._sample_for(watched):
            sample.take_gradients()

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if is_nested_step(optimizer) or _is_capturing():
            return
        watched = self._watch(optimizer)
        watched.step = recorder.step()
        if sample := self._sample_for(watched):
            sample.take_before()
        watched.is_stepping = True

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        watched = self._watched.get(id(optimizer))
        if watched is None or not watched.is_stepping or is_nested_step(optimizer):
            return
        sample, watched.sample, watched.is_stepping = watched.sample, None, False
        groups = optimizer.param_groups
        # A line search tries losses that it rejects, and what is maximised is no loss.
        if isinstance(optimizer, torch.optim.LBFGS) or any(group.get("maximize") for group in groups):
            self._health.skip_step()
        if sample is not None and watched is not self._judged:
            sample.forget_passes()  # they were another optimizer's
        if self._passes > 0:
            self._judged, watched.usual_passes = watched, self._passes
        self._passes = 0
        rate = max(map(self._rate_of, groups), default=0)
        if sample is None or not sample.finish(optimizer, self._parameters, watched.ids):
            return self._health.add_step(watched.id, watched.step, rate, 0, (), _NO_ARRAYS)
        self._health.add_step(
            watched.id, watched.step, rate, _site("step"), sample.parameters, sample.addresses
        )

    def _rate_of(self, group: dict[str, Any]) -> float:
        rate = group.get("lr")
        if isinstance(rate, torch.Tensor) and rate.is_cpu and rate.numel() == 1:
            return number_in(self._capture, rate)
        return rate if isinstance(rate, float | int) else 0

    def _end_passes(self) -> None:
        """After a loss scaler's update. Drops the losses of a step that it has skipped."""
        self._passes = 0
        self._health.skip_step()

    def _settle(self) -> None:
        while self._freed:
            self._health.optimizer_freed(self._freed.pop())
        self._survey.look_for_changes(self._optimizers())
        self._health.settle()


def _site(op: str) -> int:
    return _core.site_for(stacks.current(), op)


def _is_capturing() -> bool:
    return torch.cuda._initialized and torch.cuda.is_current_stream_capturing()


def _can_wait_for(loss: torch.Tensor) -> bool:
    return loss.is_cuda and not _is_capturing()
