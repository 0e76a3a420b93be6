"""Tells the recorder which number a trainer's own charts give to each step."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from whynan import _core
from whynan._imports import TRAINER_MODULES

if TYPE_CHECKING:
    from whynan._session import Session


class ChartSteps:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._offset: int | None = None
        self._keras_start = 0  # the step at which `fit` began
        self._loop_start = 0  # that at which accelerate's state was made or loaded
        self._logged: tuple[int, int] | None = None  # the latest step that accelerate logged, and as what

    def install(self) -> None:
        self._precede("transformers", "CallbackHandler", "on_step_begin", self._trainer_step)
        for package in "lightning", "pytorch_lightning":
            self._precede(package, "_TrainingEpochLoop", "advance", self._lightning_batch)
        self._precede("keras", "CallbackList", "on_train_begin", self._keras_fit)
        self._precede("keras", "CallbackList", "on_epoch_begin", self._keras_epoch)
        self._precede("accelerate", "Accelerator", "prepare", self._accelerate_start)
        self._precede("accelerate", "Accelerator", "load_state", self._accelerate_start)
        self._precede("accelerate", "Accelerator", "log", self._accelerate_log)

    def _precede(self, package: str, kind: str, method: str, hook: Callable[..., None]) -> None:
        """No verdict needs these hooks, so a release that lacks the method is no gap."""

        def attach() -> None:
            owner = getattr(sys.modules[TRAINER_MODULES[package]], kind, None)
            if hasattr(owner, method):
                self._session.patches.precede(owner, method, hook)

        self._session.on_import(TRAINER_MODULES[package], attach)

    def _show(self, step: int, shown: int) -> None:
        if shown - step != self._offset:
            self._offset = shown - step
            _core.add_chart_step(step, shown)

    def _trainer_step(self, _: Any, args: Any = None, state: Any = None, *__: Any, **___: Any) -> None:
        # It logs a step after counting it.
        if isinstance(done := getattr(state, "global_step", None), int):
            self._show(_core.next_step(), done + 1)

    def _lightning_batch(self, loop: Any, *_: Any, **__: Any) -> None:
        # Its loggers get this, and not `global_step`, which counts the steps of every optimizer.
        if isinstance(done := getattr(loop, "_batches_that_stepped", None), int):
            self._show(_core.next_step(), done)

    def _keras_fit(self, *_: Any, **__: Any) -> None:
        self._session.catch_up()
        self._keras_start = _core.next_step()

    def _keras_epoch(self, callbacks: Any, epoch: Any = None, *_: Any, **__: Any) -> None:
        self._session.catch_up()
        step = _core.next_step()
        batches = (getattr(callbacks, "params", None) or {}).get("steps")
        optimizer = getattr(getattr(callbacks, "model", None), "optimizer", None)
        gathered = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        if isinstance(batches, int) and isinstance(epoch, int):
            self._show(step, epoch * batches // gathered + 1)
        else:
            self._show(step, step - self._keras_start + 1)

    def _accelerate_start(self, *_: Any, **__: Any) -> None:
        self._loop_start, self._logged = _core.next_step(), None

    def _accelerate_log(self, _: Any, values: Any = None, step: Any = None, *__: Any, **___: Any) -> None:
        """The program counts for itself, perhaps in epochs or tokens. Two logs show if it counts updates."""
        finished = _core.next_step() - 1
        last = self._logged
        if not isinstance(step, int) or finished < self._loop_start or (last and last[0] == finished):
            return
        self._logged = finished, step
        if last and step - last[1] == finished - last[0]:
            self._show(self._loop_start, step - (finished - self._loop_start))
            self._loop_start = finished
