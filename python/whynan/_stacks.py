"""Describes Python call stacks to the recorder, each once."""

from __future__ import annotations

import itertools
import linecache
import os
import sys
import sysconfig
from collections.abc import Sequence
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

from whynan import _core
from whynan._core import LibraryRole
from whynan._installations import new_installations
from whynan._source import Position, SourceFacts, facts_of

_PACKAGE = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MAX_FRAMES = 48
_LONGEST_LINE = 400
# Recursion can make stacks without end. Past this many that differ in nothing else, the first stands for all.
_MAX_RECURSIVE_STACKS = 5_000


class Runtime(Protocol):
    """What a framework's own frames say about a stack."""

    kind: _core.Runtime

    def module_in(self, frame: FrameType) -> Any: ...
    def is_plumbing(self, code: CodeType) -> bool: ...
    def name_of(self, frames: list[FrameType]) -> str: ...
    def role_of(self, frames: list[FrameType]) -> _core.Role: ...


@cache
def is_library(file: str) -> bool:
    _find_installations()
    return _core.libraries.is_library(_recorded_path(file))


@cache
def has_role(role: LibraryRole, file: str, name: str) -> bool:
    """Whether libraries.toml or the project's settings give the role to this function."""
    _find_installations()
    return _core.libraries.has_role(role, _recorded_path(file), printable(name))


def locate(package: str, folder: str) -> None:
    """Makes a package a library, though it may not be installed. "" is the standard library."""
    _core.libraries.locate(package, _recorded_path(folder))
    is_library.cache_clear()
    has_role.cache_clear()


def _find_installations() -> None:
    """The program may have added to its path since the last time."""
    for folder in new_installations():
        _core.libraries.add_installation(_recorded_path(folder))


def _recorded_path(file: str) -> str:
    return printable(file if file.startswith("<") else os.path.abspath(file))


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
        self._recursive = 0
        # The native adapter knows a frame by an address inside its code, which must not be used again.
        # The lines are by instruction, since Python finds each by reading the code's table from its start.
        self._code: dict[int, tuple[CodeType, dict[int, int | None]]] = {}

    def current(self) -> int:
        return self.of(outside_frames())

    def of(self, frames: list[FrameType]) -> int:
        calls: list[tuple[Any, ...]] = []
        for frame in frames:
            code, instruction = frame.f_code, frame.f_lasti
            _, lines = self._code.get(id(code)) or self._code.setdefault(id(code), (code, {}))
            line = lines.get(instruction) or lines.setdefault(instruction, frame.f_lineno)
            module = self._runtime.module_in(frame) if self._runtime else None
            calls.append((id(code), line, id(module), type(module)))
        context = self._context()
        digest = hash((context, *calls))  # a long tuple that stayed would fragment the program's heap
        if known := self._ids.get(digest):
            return known
        folded = hash((context, None, *dict.fromkeys(calls)))
        if like := self._ids.get(folded):
            self._recursive += 1
            if self._recursive > _MAX_RECURSIVE_STACKS:
                return like
        stack = self._ids.setdefault(digest, self._define(frames))
        self._ids.setdefault(folded, stack)
        return stack

    def _context(self) -> int:
        """What a stack depends on besides its frames."""
        return 0

    def _lines(self, frames: list[FrameType]) -> list[Line]:
        runtime = self._runtime
        return [line_of(frame) for frame in frames if not (runtime and runtime.is_plumbing(frame.f_code))]

    def _define(self, frames: list[FrameType]) -> int:
        runtime, lines = self._runtime, self._lines(frames)
        if runtime is None:
            return define_stack(lines, _core.Runtime.TORCH)
        return define_stack(lines, runtime.kind, runtime.name_of(frames), runtime.role_of(frames))


class Line(NamedTuple):
    """Where one frame stands."""

    file: str
    number: int
    function: str


def line_has_role(role: LibraryRole, line: Line) -> bool:
    return has_role(role, line.file, line.function)


def line_of(frame: FrameType) -> Line:
    linecache.lazycache(frame.f_code.co_filename, frame.f_globals)  # for source in an archive
    return Line(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def define_stack(
    lines: Sequence[Line],
    runtime: _core.Runtime,
    name: str = "",
    role: _core.Role = _core.Role.PLAIN,
) -> int:
    """`lines` are innermost first. Each call defines a new stack."""
    shown = [line for line in lines if not line.file.startswith(_PACKAGE)]
    own = [line for line in shown if not is_library(line.file)]
    if len(shown) > _MAX_FRAMES:
        half = _MAX_FRAMES // 2
        shown = (shown[:half] + [line for line in shown[half:] if not is_library(line.file)])[:_MAX_FRAMES]
    positions = [Position(line.file, line.number) for line in [*shown[:1], *own]]
    source = facts_of(positions[0], positions[1:]) if shown else SourceFacts()
    telling = _telling_lines(shown)
    described = [
        (
            _cell_of(line.file) or _recorded_path(line.file),
            line.number,
            printable(line.function),
            _text(line) if line in telling or not is_library(line.file) else "",
            is_library(line.file),
        )
        for line in shown
    ]
    return _core.define_stack(described, printable(name), role, source, runtime)


def _telling_lines(lines: list[Line]) -> list[Line]:
    """The libraries' lines whose text is kept: the op's, a model's or a trainer's, and a Keras layer's."""
    inside = list(itertools.takewhile(lambda line: is_library(line.file), lines))
    beyond = (
        line for line in inside if not (line_has_role(LibraryRole.FRAMEWORK, line) or _is_pythons(line))
    )
    layers = (line for line in inside if line.function == "call")
    return [*inside[:1], *itertools.islice(beyond, 1), *itertools.islice(layers, 1)]


def _is_pythons(line: Line) -> bool:
    is_installed = "-packages" + os.sep in line.file
    return line.file.startswith("<") or (line.file.startswith(_STANDARD_LIBRARY) and not is_installed)


def _cell_of(file: str) -> str:
    """IPython compiles each cell under a made-up name."""
    kind = getattr(sys.modules.get("IPython.core.interactiveshell"), "InteractiveShell", None)
    compiler = getattr(getattr(kind, "_instance", None), "compile", None)
    number = getattr(compiler, "_filename_map", {}).get(file)
    return f"<cell {number}>" if isinstance(number, int) else ""


def _text(line: Line, offset: int = 0) -> str:
    if line.file == "<string>":  # from Python 3.13, the text of `python -c`, which may hold a secret
        return ""
    text = linecache.getline(line.file, line.number + offset).strip()
    # The end of a long line is kept too: a `whynan: ignore` would be there.
    half = _LONGEST_LINE // 2
    return printable(text if len(text) <= _LONGEST_LINE else f"{text[:half]} … {text[-half:]}")
