"""`whynan run --pdb`: a debugger on the frames that python/bindings/birth_frames.cc has copied."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

from whynan import _core
from whynan._core import recorder
from whynan._stacks import _PACKAGE, _recorded_path

if TYPE_CHECKING:
    from whynan._core import FrameCopy

VARIABLE = "WHYNAN_PDB"


class Debugger:
    def __init__(self, claim: str, frameworks: Sequence[str]) -> None:
        self._claim = claim
        self._frameworks = frameworks
        self._since = recorder.mark()
        self.is_waiting = True
        _core.keep_birth_frames(True)

    def open_if_faulty(self, live: bool) -> bool:
        """Whether it opened and the user quit. It opens once in a run, in the process of the birth."""
        if not self.is_waiting or not (report := recorder.report(self._since, live)).is_fault:
            return False
        finding = json.loads(report.json())["findings"][0]
        if finding["birth"]["kind"] == "received":
            return False
        copies = _core.frames_of_birth(report, 0)
        self.is_waiting = False
        _core.keep_birth_frames(False)
        if not _is_first_to_claim(self._claim):
            return False
        frames, index, note = self._choose(copies, finding["stack"])
        print(
            f"{report.text().decode(errors='replace').rstrip()}\n\nwhynan: {note}",
            file=sys.stderr,
            flush=True,
        )
        return _interact(frames, index)

    def _choose(self, copies: list[list[FrameCopy]], stack: list[Any]) -> tuple[list[FrameCopy], int, str]:
        """The frames to show, innermost first; the one to start in; and what to say of it."""
        stacks = [_outside(frames) for frames in copies]
        lines = [(frame["file"], frame["line"]) for frame in stack]
        for frames in stacks:
            index = self._first_of_program(frames)
            # Compiled code, a replay and a derivative give birth below other frames than the finding's.
            if frames and lines and lines[0] in map(_line_of, frames[: index + 1]):
                return frames, index, "this is the frame of the birth, with its variables as they were then"
        frames = stacks[-1] if stacks and stacks[-1] else _outside(_core.copy_frames())
        where = "where the birth was seen" if stacks and stacks[-1] else "where the fault was found"
        return frames, self._first_of_program(frames), f"the frame of the birth is gone; this is {where}"

    def _first_of_program(self, frames: list[FrameCopy]) -> int:
        """A model's code may be a library's, so only the frameworks' own frames are passed over."""
        packages = (str(names.get("__name__")).partition(".")[0] for _, _, names, _ in frames)
        return next((index for index, name in enumerate(packages) if name not in self._frameworks), 0)


def _outside(frames: list[FrameCopy]) -> list[FrameCopy]:
    return [frame for frame in frames if not frame[0].co_filename.startswith(_PACKAGE)]


def _line_of(frame: FrameCopy) -> tuple[str, int | None]:
    return _recorded_path(frame[0].co_filename), frame[1]


def _is_first_to_claim(path: str) -> bool:
    with contextlib.suppress(OSError):
        # Once the launcher has ended, the path may be another process's.
        if os.readlink(path).startswith("/memfd:whynan-pdb"):
            with open(path, "ab", buffering=0) as claims:
                claims.write(b".")
                return claims.tell() == 1
    return False


def _traceback_of(frames: list[FrameCopy]) -> TracebackType | None:
    """Through new frames, each with the place and the variables of one that was copied."""
    traceback = None
    for code, line, global_names, local_names in frames:
        line = line or code.co_firstlineno
        stub = compile("\n" * (line - code.co_firstlineno) + "0 / 0", code.co_filename, "exec")
        try:
            exec(
                stub.replace(co_name=code.co_name, co_firstlineno=code.co_firstlineno),
                global_names,
                local_names,
            )
        except ZeroDivisionError as error:
            assert error.__traceback__ is not None and error.__traceback__.tb_next is not None
            made = error.__traceback__.tb_next
            traceback = TracebackType(traceback, made.tb_frame, made.tb_lasti, line)
    return traceback


def _interact(frames: list[FrameCopy], index: int) -> bool:
    """Whether the user quit."""
    if not frames:
        return False
    import pdb  # late, since the program may have modules with the names of those that it imports

    class AtBirth(pdb.Pdb):
        def get_stack(self, *where: Any) -> Any:
            stack, last = super().get_stack(*where)
            return stack, last - index

    with contextlib.ExitStack() as files:
        try:
            has_stdin = sys.stdin.fileno() == 0
        except (AttributeError, OSError, ValueError):
            has_stdin = False
        if has_stdin:
            debugger = AtBirth(nosigint=True)
        else:  # multiprocessing gives its children /dev/null, and leaves the descriptor open
            debugger = AtBirth(
                stdin=files.enter_context(open(0, closefd=False)), stdout=sys.stdout, nosigint=True
            )
        debugger.reset()
        interact = _core.as_callback(debugger.interaction)
        traceback = _traceback_of(frames)
        _core.call_without_new_harm(lambda: interact(None, traceback))
    return debugger.quitting
