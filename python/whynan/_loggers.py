"""Watches a trainer's run, and writes the findings to its loggers."""

from __future__ import annotations

import atexit
import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from whynan._watch import Finding, Run, watch

# Takes a key, a number or a text, and the trainer's step.
Logger = Callable[[str, int | str, int], None]


def tensorboard_logger(writer: Any) -> Logger:
    def log(key: str, value: int | str, step: int) -> None:
        (writer.add_text if isinstance(value, str) else writer.add_scalar)(key, value, step)
        writer.flush()

    return log


def wandb_logger(run: Any, step_key: str) -> Logger:
    def log(key: str, value: int | str, step: int) -> None:
        if isinstance(value, str):
            run.summary[key] = value
        else:
            run.log({key: value, step_key: step})

    return log


def mlflow_logger(client: Any, run_id: str) -> Logger:
    def log(key: str, value: int | str, step: int) -> None:
        if isinstance(value, str):
            client.set_tag(run_id, key, value)
        else:
            client.log_metric(run_id, key, value, step=step)

    return log


def _text_of(finding: Finding) -> str:
    place = f" at {finding.stack[0].file}:{finding.stack[0].line}" if finding.stack else ""
    name = f" in {finding.name}" if finding.name else ""
    return (
        f"{finding.severity} ({finding.cause}): {finding.harm}\n\nwhere: {finding.op}{name}{place}\n\n"
        f"why: {finding.explanation}\n\nfix: {finding.fix}"
    )


class LoggedWatch:
    """A `watch` block that one hook of a trainer opens and another closes."""

    def __init__(self, loggers: Sequence[Logger], step: Callable[[], int], options: dict[str, Any]) -> None:
        self._loggers = list(loggers)
        self._step = step
        self._count = 0
        self._on_finding = options.get("on_finding")
        self._block: contextlib.ExitStack | None = contextlib.ExitStack()
        self.run: Run = self._block.enter_context(watch(**{**options, "on_finding": self._log_finding}))
        atexit.register(self.close)  # a trainer that raises may call no hook
        self._log("whynan/findings", 0)

    def close(self, error: BaseException | None = None) -> None:
        block, self._block = self._block, None
        if block is None:
            return
        atexit.unregister(self.close)
        try:
            block.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)
        finally:
            # One on training may have been withdrawn since.
            self._log("whynan/findings", len(self.run.findings))
            self._log("whynan/verdict", self.run.verdict)

    def _log_finding(self, finding: Finding) -> None:
        self._count += 1
        self._log(f"whynan/finding_{self._count}", _text_of(finding))
        self._log("whynan/findings", self._count)
        if self._on_finding is not None:
            self._on_finding(finding)

    def _log(self, key: str, value: int | str) -> None:
        for logger in self._loggers:
            try:
                logger(key, value, self._step())
            except Exception as error:  # the training must go on
                print(f"whynan: could not log {key}: {type(error).__name__}: {error}", file=sys.stderr)
