"""A recording in this process, which attaches to each framework as that is imported."""

from __future__ import annotations

import _thread
import functools
import importlib
import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from whynan import _children, _core, _debugger, _lookout, _numpy, _signals, _stops
from whynan._core import recorder
from whynan._imports import hide_finder, when_imported
from whynan._keras_files import name_keras_entries
from whynan._patches import Patches, as_program, as_whynan, is_interruption, never_throw
from whynan._stacks import is_library, locate, outside_frames
from whynan._trainers import ChartSteps

# Each framework's module, its name, and the package here that attaches to it.
_FRAMEWORKS = (
    ("torch", "PyTorch", "whynan._torch"),
    ("tensorflow", "TensorFlow", "whynan._tensorflow"),
    ("jax", "JAX", "whynan._jax"),
    ("onnxruntime", "ONNX Runtime", "whynan._onnxruntime"),
)


class StoppedOnFault(SystemExit):
    """Raised in the program when it was asked to stop on a fault. Uncaught, it exits with status 1."""


class Session:
    def __init__(self, folder: Path, spill: str, settings: _core.Settings, parent_sequence: int = 0) -> None:
        self._folder = folder
        self._has_launcher = bool(spill)
        self.level = settings.level
        self.has_filters = settings.has_filters
        self.is_whole_process = False  # and not a block of code
        self.patches = Patches()
        self.stop_since: _core.Mark | None = None
        self.debugger: _debugger.Debugger | None = None
        self.listeners: list[Callable[[], None]] = []  # called where the program's own code may run
        self.thread_hooks: list[Callable[[], None]] = []
        self.catch_up_hooks: list[Callable[[], None]] = []
        self.settle_hooks: list[Callable[[], None]] = []
        self._sinks_judged = 0
        self._variables = {**settings.variables, "WHYNAN_TRACE": str(folder)}
        self._start: Callable[[], None] = lambda: recorder.start(
            folder, spill, settings, _rank(), parent_sequence
        )

    def begin(self) -> None:
        global current
        _core.instruction_set()  # a bad WHYNAN_ISA is an error here, and not in every scan
        current = self
        self._start()
        locate("", sysconfig.get_path("stdlib"))  # which also drops the roles of an earlier recording
        _core.values.clear()
        _signals.defer_handlers(self.patches)
        _stops.note_requests(self.patches, self._folder)
        self.patches.precede(threading.Thread, "_bootstrap_inner", self.enter_thread)
        self.patches.replace(_thread, "start_new_thread", self._entering_thread)
        # This is how multiprocessing's children leave.
        self.patches.precede(os, "_exit", lambda *_, **__: self.end())
        _children.watch_commands(self, None if self._has_launcher else self._variables)
        if not self.is_whole_process:
            self.settle_hooks.append(lambda: _children.note_failures(self._folder))
        ChartSteps(self).install()
        name_keras_entries(self)
        self.on_import("numpy", self._attach_numpy)
        for module, name, adapter in _FRAMEWORKS:
            self.on_import(module, functools.partial(self._attach, module, name, adapter))

    @as_whynan
    def end(self) -> None:
        global current
        if current is self:
            current = None
            self.settle()
            self.patches.close()
            recorder.finish()

    def catch_up(self) -> None:
        """Records the calls that the program has run ahead of, before something that must follow them."""
        for hook in self.catch_up_hooks:
            hook()

    def settle(self) -> None:
        """Judges what the frameworks still hold, before a verdict."""
        self.catch_up()
        recorder.catch_up()
        recorder.suspect_skipped_ops()
        for hook in self.settle_hooks:
            hook()

    @property
    def may_stop(self) -> bool:
        """Whether a fault has to be found before an optimizer uses it."""
        return self.stop_since is not None or (self.debugger is not None and self.debugger.is_waiting)

    def stop_if_faulty(self) -> None:
        """Adapters call this wherever the program may be stopped, or its callbacks may run."""
        for listener in self.listeners[:]:
            listener()
        if not self.may_stop:
            return
        recorder.catch_up()
        recorder.suspect_skipped_ops()  # so that the gradients are judged before the update
        if self._sinks_judged == recorder.sink_count():
            return
        self._sinks_judged = recorder.sink_count()
        has_quit = self.debugger is not None and self.debugger.open_if_faulty(True)
        if has_quit or (self.stop_since is not None and recorder.report(self.stop_since, True).is_fault):
            raise StoppedOnFault(1)

    def on_import(self, module: str, attach: Callable[[], None]) -> None:
        when_imported(module, never_throw(lambda: attach() if current is self else None))

    def _attach_numpy(self) -> None:
        _numpy.attach(self.patches, self.catch_up)
        self.thread_hooks.append(_numpy.listen)

    def _attach(self, module: str, name: str, adapter: str) -> None:
        """An adapter uses private parts of its framework. It raises if one is not as it expects."""
        patches, self.patches = self.patches, Patches()
        hooks = self.thread_hooks[:], self.settle_hooks[:]
        try:
            locate(module, sys.modules[module].__path__[0])
            importlib.import_module(adapter).attach(self)
        except Exception as error:
            self.patches.close()
            self.patches = patches
            self.thread_hooks, self.settle_hooks = hooks
            if is_interruption(error):
                raise
            version = getattr(sys.modules[module], "__version__", "")
            what = f"{name} {version}, which whynan cannot hook ({type(error).__name__}: {error!s:.200})"
            recorder.unwatched(what, _is_imported_by_program())
        else:
            patches.enter_context(self.patches)
            self.patches = patches

    def _entering_thread(self, start: Any) -> Any:
        def start_new_thread(*given: Any) -> Any:
            @as_whynan
            def run(*args: Any, **kwargs: Any) -> Any:
                never_throw(self.enter_thread)()
                return as_program(given[0])(*args, **kwargs)

            return start(run, *given[1:]) if given and callable(given[0]) else start(*given)

        return start_new_thread

    def enter_thread(self, *_: object) -> None:
        for hook in self.thread_hooks:
            hook()


current: Session | None = None
hide_finder(as_whynan)


def _rank() -> int:
    rank = os.environ.get("WHYNAN_RANK") or os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def _is_imported_by_program() -> bool:
    """Libraries import frameworks that they may never run."""
    importer = next((f for f in outside_frames() if not f.f_code.co_filename.startswith("<frozen")), None)
    return importer is not None and not is_library(importer.f_code.co_filename)


def join_run(environment: dict[str, str]) -> None:
    """Records this process for the `whynan run` that it descends from, and that set these variables."""
    settings = _core.Settings.of_run(environment)
    spill = environment.get("WHYNAN_SPILL", "")  # only a launcher gives one, and a `watch` block does not
    parent_sequence = 0 if spill else int(environment.get(_children.PARENT_SEQUENCE, 0))
    session = Session(Path(environment["WHYNAN_TRACE"]), spill, settings, parent_sequence)
    session.is_whole_process = True
    if _lookout.VARIABLE in environment:
        session._variables[_lookout.VARIABLE] = environment[_lookout.VARIABLE]
    session.begin()
    if settings.stop_on_fault:
        session.stop_since = recorder.mark()
    if _debugger.VARIABLE in environment:
        frameworks = [module for module, _, _ in _FRAMEWORKS]
        session.debugger = _debugger.Debugger(environment[_debugger.VARIABLE], frameworks)


def leave_run() -> None:
    if current is not None:
        if isinstance(getattr(sys, "last_value", None), Exception):
            current.catch_up()
            recorder.crashed()
        session = current
        session.end()
        if session.debugger is not None:
            never_throw(session.debugger.open_if_faulty)(False)
