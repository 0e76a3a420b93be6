"""Notices a thread that a native library has started, once that runs PyTorch from Python."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING

import torch

from whynan import _core
from whynan._core import recorder
from whynan._patches import never_throw
from whynan._threads import run_on_other_threads
from whynan._torch.capture import Capture

if TYPE_CHECKING:
    from whynan._session import Session

_GAP = "the first ops on a thread that a native library started; hand that work to a Python thread"


class _Thread(threading.local):
    is_known = False


_thread = _Thread()
_older: set[int] = set()  # threads that were running as the watch began, and have not gone on yet


def _meet() -> None:
    _thread.is_known = True
    _older.discard(threading.get_ident())


def watch_native_threads(session: Session, capture: Capture) -> None:
    """No hook runs as such a thread begins. Its first tensor gives it away, and by then an op has run."""

    def note_first_tensor() -> None:
        # Autograd's threads take the state of the thread that they work for.
        is_known = (
            _thread.is_known or threading.get_ident() in _older or torch._C._current_graph_task_id() != -1
        )
        if not is_known and not capture.is_watching():
            recorder.unwatched(_GAP, True)
            session.enter_thread()

    _older.update(sys._current_frames())
    _meet()
    never_throw(run_on_other_threads)(_meet)
    session.thread_hooks.append(_meet)
    _core.note_first_objects(torch.Tensor, never_throw(note_first_tensor))
    session.patches.callback(_core.note_first_objects, torch.Tensor, None)
