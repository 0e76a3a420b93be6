"""Describes Python call stacks to the recorder, each once."""

from __future__ import annotations

import linecache
import os
import sys
import sysconfig
from functools import cache
from types import CodeType, FrameType
from typing import Any, Protocol

from whynan import _core

_PACKAGE = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_LINES_THAT_FOLLOW = 2
_MOST_FRAMES = 48
_LONGEST_LINE = 400


class Runtime(Protocol):
    """What a framework's own frames say about a stack."""

    def module_in(self, frame: FrameType) -> Any: ...
    def is_plumbing(self, code: CodeType) -> bool: ...
    def name_of(self, frames: list[FrameType]) -> str: ...
    def role_of(self, frames: list[FrameType]) -> _core.Role: ...


@cache
def is_library(file: str) -> bool:
    parts = file.split(os.sep)
    return (
        "site-packages" in parts
        or "dist-packages" in parts
        or file.startswith((_STANDARD_LIBRARY, "<frozen"))
    )


def outside_frames() -> list[FrameType]:
    """The caller's stack, innermost first, without whynan's own frames."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            frames.append(frame)
        frame = frame.f_back
    return frames


def printable(text: str) -> str:
    """A path may hold bytes that are not text."""
    return text.encode(errors="backslashreplace").decode()


class Stacks:
    def __init__(self, runtime: Runtime | None = None) -> None:
        self._runtime = runtime
        self._ids: dict[int, int] = {}
        # The native adapter knows a frame by an address inside its code, which must not be used again.
        self._code: dict[int, CodeType] = {}

    def current(self) -> int:
        frames = outside_frames()
        key: list[Any] = []
        for frame in frames:
            self._code[id(frame.f_code)] = frame.f_code
            key += id(frame.f_code), frame.f_lineno
            if self._runtime and (module := self._runtime.module_in(frame)) is not None:
                key += id(module), type(module)
        digest = hash(tuple(key))  # a long tuple that stayed would fragment the program's heap
        return self._ids.get(digest) or self._ids.setdefault(digest, self._define(frames))

    def _define(self, frames: list[FrameType]) -> int:
        runtime = self._runtime
        shown = [frame for frame in frames if not (runtime and runtime.is_plumbing(frame.f_code))]
        own = [frame for frame in shown if not is_library(frame.f_code.co_filename)]
        if len(shown) > _MOST_FRAMES:
            shown = (shown[: _MOST_FRAMES // 2] + [f for f in shown[_MOST_FRAMES // 2 :] if f in own])[
                :_MOST_FRAMES
            ]
        following = [_line(own[0], offset + 1) for offset in range(_LINES_THAT_FOLLOW)] if own else []
        described = [
            (
                printable(_path(frame)),
                frame.f_lineno or 0,
                printable(frame.f_code.co_name),
                _line(frame) if frame is shown[0] or frame in own else "",
                frame not in own,
            )
            for frame in shown
        ]
        name = printable(runtime.name_of(frames)) if runtime else ""
        role = runtime.role_of(frames) if runtime else _core.Role.PLAIN
        return _core.define_stack(described, name, role, "\n".join(following))


def _path(frame: FrameType) -> str:
    file = frame.f_code.co_filename
    return file if file.startswith("<") else os.path.abspath(file)


def _line(frame: FrameType, offset: int = 0) -> str:
    text = linecache.getline(
        frame.f_code.co_filename, (frame.f_lineno or 0) + offset, frame.f_globals
    ).strip()
    # The end of a long line is kept too: a `whynan: ignore` would be there.
    half = _LONGEST_LINE // 2
    return printable(text if len(text) <= _LONGEST_LINE else f"{text[:half]} … {text[-half:]}")
