"""Attaches to PyTorch."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING

import torch

from whynan._core import Level, recorder
from whynan._torch.batches import Batches
from whynan._torch.capture import Capture
from whynan._torch.checkpoints import Checkpoints
from whynan._torch.distributed import follow_callbacks, follow_rank
from whynan._torch.earlier_weights import name_earlier_weights
from whynan._torch.exits import Exits
from whynan._torch.gpu import GpuSinks
from whynan._torch.kernels import watch_kernels
from whynan._torch.native import BuildError, NativeCapture
from whynan._torch.native_threads import watch_native_threads
from whynan._torch.resizes import watch_resizes
from whynan._torch.sentinel import SentinelSinks
from whynan._torch.shadow import start_shadow
from whynan._torch.sinks import Sinks
from whynan._torch.streams import share_streams
from whynan._torch.training import Training

if TYPE_CHECKING:
    from whynan._session import Session


@functools.cache
def _capture() -> Capture:
    try:
        return NativeCapture()
    except BuildError as error:
        from whynan._torch.python_mode import PythonCapture

        print(f"whynan: {error}; using the Python mode, which is slower", file=sys.stderr)
        return PythonCapture()


def attach(session: Session) -> None:
    capture = _capture()
    share_streams()
    if session.level is Level.sentinel and isinstance(capture, NativeCapture):
        sinks: Sinks = SentinelSinks(session, capture, capture.adapter)
    elif session.level is not Level.full and not session.has_filters and isinstance(capture, NativeCapture):
        sinks = GpuSinks(session, capture, capture.adapter)
    else:
        sinks = Sinks(session, capture)
    sinks.install()
    if session.level is not Level.sentinel and isinstance(capture, NativeCapture):
        start_shadow(session, capture.adapter)
    if session.level is not Level.sentinel:
        Training(session, capture).install()
        watch_resizes(session.patches, capture)
    Exits(session, capture, sinks).install()
    watch_kernels(session, capture)  # after those, so that its hooks come before theirs
    Batches().install(session.patches)
    Checkpoints(session, capture).install()
    follow_rank(session.patches)
    follow_callbacks(session.patches, capture)
    session.patches.enter_context(capture.watching())
    session.thread_hooks.append(capture.update_thread)
    watch_native_threads(session, capture)
    if not session.is_whole_process:
        name_earlier_weights(session.patches, capture)
    session.on_import("torch._dynamo", lambda: _watch_compiler(session, capture, sinks))


def _watch_compiler(session: Session, capture: Capture, sinks: Sinks) -> None:
    try:
        from whynan._torch.compiled import Compiler

        Compiler(capture, sinks).install(session.patches)
        compiling = torch._dynamo.convert_frame, "trace_frame"
        session.patches.precede(*compiling, lambda *_, **__: sinks.before_compiling())
    except Exception as error:
        what = f"torch.compile, which whynan cannot hook ({type(error).__name__}: {error!s:.200})"
        # Every optimizer imports Dynamo, so this counts only once something is compiled.
        session.patches.precede(torch._dynamo, "optimize", lambda *_, **__: recorder.unwatched(what, True))
        if any(map(callable, getattr(torch._dynamo.eval_frame, "cached_backends", {}).values())):
            recorder.unwatched(what, True)  # before the watch began
