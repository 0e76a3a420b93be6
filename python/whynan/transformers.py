"""A callback for Hugging Face's Trainer, and for the trainers that derive from it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.integrations.integration_utils import MLflowCallback, TensorBoardCallback, WandbCallback

from whynan._loggers import LoggedWatch, Logger, mlflow_logger, tensorboard_logger, wandb_logger
from whynan._watch import Run

__all__ = ["WhynanCallback"]


class WhynanCallback(TrainerCallback):  # type: ignore[misc]
    """Watches `trainer.train()`, and logs each finding to where the trainer reports.

    `options` are those of `whynan.watch`. `run` is the report on the latest training.
    """

    def __init__(self, trainer: Trainer, **options: Any) -> None:
        self._trainer = trainer
        self._options = options
        self._watch: LoggedWatch | None = None
        self.run: Run | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.on_train_end()  # if the last training raised
        loggers = list(self._loggers()) if self._trainer.is_world_process_zero() else []
        self._watch = LoggedWatch(loggers, lambda: self._trainer.state.global_step, self._options)
        self.run = self._watch.run

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._watch is not None:
            self._watch.close()

    def _loggers(self) -> Iterator[Logger]:
        """They are kept from the start, since the trainer lets go of them before our last hook."""
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, TensorBoardCallback) and callback.tb_writer is not None:
                yield tensorboard_logger(callback.tb_writer)
            elif isinstance(callback, WandbCallback):
                import wandb

                if wandb.run is not None:
                    yield wandb_logger(wandb.run, "train/global_step")
            elif isinstance(callback, MLflowCallback):
                import mlflow

                if (active := mlflow.active_run()) is not None:
                    yield mlflow_logger(mlflow.MlflowClient(), active.info.run_id)
