"""Attaches to PyTorch."""

from __future__ import annotations

import functools
import sys
import threading
from typing import TYPE_CHECKING

from whynan._core import recorder
from whynan._imports import when_imported
from whynan._torch.capture import Capture
from whynan._torch.distributed import follow_callbacks, follow_rank
from whynan._torch.native import BuildError, NativeCapture
from whynan._torch.sinks import Sinks
from whynan._torch.streams import share_streams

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
    Sinks(session, capture).install()
    follow_rank(session.patches)
    follow_callbacks(session.patches, capture)
    session.patches.enter_context(capture.watching())
    session.thread_hooks.append(capture.watch_new_thread)
    if threading.current_thread() is not threading.main_thread() and not capture.watch_main_thread():
        recorder.unwatched("the main thread, since torch was first imported on another", True)
    when_imported("torch._inductor.output_code", lambda: _count_compiled_calls(session))


def _count_compiled_calls(session: Session) -> None:
    graph = getattr(sys.modules["torch._inductor.output_code"], "CompiledFxGraph", None)
    if graph is not None and recorder.is_recording():
        session.patches.precede(
            graph, "__call__", lambda *_: recorder.unwatched("ops inside torch.compile", False)
        )
