"""Notes which processes the program asks to stop, as a pool does with its workers.

Their journals end as abruptly as those of processes that were killed at work, and only this note tells the
two apart. It is a line in the process's .running file; see docs/trace-format.md.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from whynan._patches import Patches

_REQUESTS = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP)


def note_requests(patches: Patches, folder: Path) -> None:
    def note_self(*_: object, **__: object) -> None:
        _note(folder, lambda pid: pid == os.getpid())

    def on_kill(target: object = None, number: object = None, *_: object, **__: object) -> None:
        if number in _REQUESTS:
            _note(folder, lambda pid: target in (pid, -os.getpgid(pid)))

    def on_killpg(group: object = None, number: object = None, *_: object, **__: object) -> None:
        if number in _REQUESTS:
            _note(folder, lambda pid: group == os.getpgid(pid))

    patches.precede(os, "kill", on_kill)
    patches.precede(os, "killpg", on_killpg)
    patches.precede(os, "execv", note_self)
    patches.precede(os, "execve", note_self)
    # A worker that is the first to import NumPy has a parent with no hooks, and that stops it when it likes.
    process = sys.modules.get("multiprocessing.process")
    if process is not None and process.current_process().daemon:
        note_self()


def _note(folder: Path, is_meant: Callable[[int], bool]) -> None:
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            pid = name[1:].partition("-")[0]
            if name.endswith(".running") and pid.isdecimal():
                with contextlib.suppress(OSError):
                    if is_meant(int(pid)) and _is_alive(pid):
                        _append(folder / name)


def _is_alive(pid: str) -> bool:
    """One that was killed earlier can be signalled until its parent has waited for it."""
    return not Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")


def _append(path: Path) -> None:
    # Never created, since its process removes it as it finishes.
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW), "wb") as file:
        file.write(b"stopped\n")
