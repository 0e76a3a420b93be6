"""A callback for Lightning."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from whynan._loggers import LoggedWatch, Logger, mlflow_logger, tensorboard_logger, wandb_logger
from whynan._watch import Run

# Lightning comes under two names, and a trainer of one refuses a callback of the other.
if TYPE_CHECKING or "pytorch_lightning" not in sys.modules or "lightning" in sys.modules:
    from lightning.pytorch import Callback, loggers
else:
    from pytorch_lightning import Callback, loggers

__all__ = ["WhynanCallback"]


class WhynanCallback(Callback):  # type: ignore[misc]
    """Watches `trainer.fit()`, and logs each finding to the trainer's loggers.

    `options` are those of `whynan.watch`. `run` is the report on the latest fit.
    """

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._watch: LoggedWatch | None = None
        self.run: Run | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A trainer is pickled for the processes that it spawns, and a watch stays with its own."""
        return type(self), (), {"_options": self._options}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            own = [_logger_for(logger) for logger in trainer.loggers] if trainer.is_global_zero else []
            self._watch = LoggedWatch(own, lambda: trainer.global_step, self._options)
            self.run = self._watch.run

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._watch is not None:
            self._watch.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._watch is not None:
            self._watch.close(exception)


def _logger_for(logger: Any) -> Logger:
    if isinstance(logger, loggers.TensorBoardLogger):
        return tensorboard_logger(logger.experiment)
    if isinstance(logger, loggers.WandbLogger):
        return wandb_logger(logger.experiment, "trainer/global_step")
    if isinstance(logger, loggers.MLFlowLogger) and logger.run_id is not None:
        return mlflow_logger(logger.experiment, logger.run_id)

    def log_numbers(key: str, value: int | str, step: int) -> None:
        if not isinstance(value, str):
            logger.log_metrics({key: value}, step)

    return log_numbers
