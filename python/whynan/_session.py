"""A recording in this process, which attaches to each framework as that is imported."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from whynan import _core, _numpy
from whynan._core import recorder
from whynan._imports import when_imported
from whynan._patches import Patches, guest
from whynan._stacks import is_library, outside_frames

_UNSUPPORTED = {"tensorflow": "TensorFlow", "jax": "JAX", "onnxruntime": "ONNX Runtime"}


class StoppedOnFault(SystemExit):
    """Raised in the program when it was asked to stop on a fault. Uncaught, it exits with status 1."""


class Session:
    def __init__(self, folder: Path, spill: str, level: str) -> None:
        self.patches = Patches()
        self.stop_since: _core.Mark | None = None
        self.thread_hooks: list[Callable[[], None]] = []
        self.settle_hooks: list[Callable[[], None]] = []
        self._sinks_judged = 0
        self._start: Callable[[], None] = lambda: recorder.start(folder, spill, level == "full", _rank())

    def begin(self) -> None:
        global current
        _core.instruction_set()  # a bad WHYNAN_ISA is an error here, and not in every scan
        current = self
        self._start()
        self.patches.precede(threading.Thread, "_bootstrap_inner", self._enter_thread)
        self._on_import("numpy", self._attach_numpy)
        self._on_import("torch", self._attach_torch)
        for module, name in _UNSUPPORTED.items():
            if module not in sys.modules:
                self._on_import(module, lambda name=name: _note_unsupported(name))  # type: ignore[misc]

    def end(self) -> None:
        global current
        if current is self:
            current = None
            self.settle()
            self.patches.close()
            recorder.finish()

    def settle(self) -> None:
        """Judges what the frameworks still hold, before a verdict."""
        recorder.catch_up()
        for hook in self.settle_hooks:
            hook()

    def stop_if_faulty(self) -> None:
        if self.stop_since is None:
            return
        recorder.catch_up()
        if self._sinks_judged == recorder.sink_count():
            return
        self._sinks_judged = recorder.sink_count()
        if recorder.report(self.stop_since, True).is_fault:
            raise StoppedOnFault(1)

    def _on_import(self, module: str, attach: Callable[[], None]) -> None:
        when_imported(module, guest(lambda: attach() if current is self else None))

    def _attach_numpy(self) -> None:
        _numpy.attach(self.patches)
        self.thread_hooks.append(_numpy.listen)

    def _attach_torch(self) -> None:
        from whynan._torch import attach

        attach(self)

    def _enter_thread(self, _: threading.Thread) -> None:
        for hook in self.thread_hooks:
            hook()


current: Session | None = None


def _rank() -> int:
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def _note_unsupported(name: str) -> None:
    # Libraries import frameworks that they may never run.
    importer = next((f for f in outside_frames() if not f.f_code.co_filename.startswith("<frozen")), None)
    by_program = importer is not None and not is_library(importer.f_code.co_filename)
    recorder.unwatched(f"{name}, which whynan cannot watch", by_program)


def join_run() -> None:
    """Records this process for the `whynan run` that it descends from."""
    environment = os.environ
    session = Session(
        Path(environment["WHYNAN_TRACE"]), environment["WHYNAN_SPILL"], environment["WHYNAN_LEVEL"]
    )
    session.begin()
    if environment.get("WHYNAN_STOP_ON_FAULT"):
        session.stop_since = recorder.mark()

    def finish(*_: Any) -> None:
        error = getattr(sys, "last_value", None)
        if isinstance(error, Exception):
            recorder.crashed()
        session.end()

    atexit.register(finish)
    # This is how multiprocessing's children leave.
    session.patches.precede(os, "_exit", finish)
