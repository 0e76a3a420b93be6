"""Stacks that show the program's own lines while an FX graph that Dynamo made from them runs."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from whynan._core import LibraryRole, Role
from whynan._stacks import Line, Stacks, define_stack, is_library, line_has_role, outside_frames
from whynan._torch.frames import COMPILED, TorchFrames

_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_VARIABLE = re.compile(r"([LG])\['(\w+)'\]")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*)_at_\d+")
_DYNAMO = os.path.join("torch", "_dynamo", "")
# What Dynamo calls the module that it was given.
_OWN_MODULE = ("self", "fn")
_WRAPPERS = (COMPILED, "__self__")


class ModulePath(NamedTuple):
    scope: str  # L for a local variable, G for a global one
    variable: str
    path: str


class _Node(NamedTuple):
    lines: list[Line]
    module: ModulePath | None


class _Caller(NamedTuple):
    lines: list[Line]
    name: str
    path: str  # the name, or nothing for an outermost module
    role: Role


class _Replaying(threading.local):
    caller = 0


def modules_of(node: Any) -> list[ModulePath]:
    """Those that the node was traced in, outermost first."""
    paths = []
    for source, _ in node.meta.get("nn_module_stack", {}).values():
        if found := _VARIABLE.search(source):
            parts = [part for part in re.findall(r"\w+", source[found.end() :]) if part not in _WRAPPERS]
            paths.append(ModulePath(found[1], found[2], ".".join(parts)))
    return paths


def _describe(node: Any) -> _Node:
    frames = reversed(_FRAME.findall(node.stack_trace or ""))
    lines = [Line(file, int(number), _RESUMED.sub(r"\1", function)) for file, number, function in frames]
    return _Node(lines, next(reversed(modules_of(node)), None))


def _name(caller: _Caller, module: ModulePath | None) -> str:
    if module is None:
        return caller.name
    if module.variable not in _OWN_MODULE:
        return module.path or module.variable
    return ".".join(filter(None, (caller.path, module.path))) or caller.name


def _around(node: _Node, caller: _Caller) -> list[Line]:
    """The caller's lines, less the compiled function's own frame, which no longer knows its line."""
    lines = [line for line in caller.lines if _DYNAMO not in line.file]
    return lines[1:] if node.lines and lines and lines[0].file == node.lines[-1].file else lines


class GraphStacks(Stacks):
    def __init__(self, runtime: TorchFrames) -> None:
        super().__init__(runtime)
        self._torch = runtime
        self._graphs: dict[str, dict[int, _Node]] = {}  # by the file and line of the generated code
        self._callers: dict[int, _Caller] = {}
        self._replaying = _Replaying()

    def add_graph(self, module: Any) -> None:
        code = module.forward.__code__
        nodes = [_describe(node) for node in module.graph.nodes]
        self._graphs[code.co_filename] = {
            code.co_firstlineno + offset: nodes[index]
            for offset, index in module._lineno_map.items()
            if index is not None
        }

    def caller(self) -> int:
        """The current stack, which a replay may later stand in."""
        stack = self.current()
        if stack not in self._callers:
            self._callers[stack] = self._caller_of(outside_frames())
        return stack

    @contextlib.contextmanager
    def called_from(self, caller: int) -> Iterator[None]:
        """For a thread that does nothing but replay."""
        self._replaying.caller = caller
        try:
            yield
        finally:
            self._replaying.caller = 0

    def _context(self) -> int:
        return self._replaying.caller

    def _lines(self, frames: list[FrameType]) -> list[Line]:
        # Generated code, such as that which joins DDP's regions, is not the program's.
        return [line for line in super()._lines(frames) if not line.file.startswith("<eval_with_key>")]

    def _caller_of(self, frames: list[FrameType]) -> _Caller:
        torch = self._torch
        return _Caller(
            self._lines(frames), torch.name_of(frames), torch.path_of(frames), torch.role_of(frames)
        )

    def _define(self, frames: list[FrameType]) -> int:
        graphs = [index for index, frame in enumerate(frames) if frame.f_code.co_filename in self._graphs]
        if self._replaying.caller:
            caller = self._callers[self._replaying.caller]
        elif graphs:
            caller = self._caller_of(frames[graphs[-1] + 1 :])
        else:
            return super()._define(frames)
        if not graphs:
            role = self._torch.role_of(frames)
            return define_stack(
                caller.lines, self._torch.kind, caller.name, role if role == Role.ENGINE else caller.role
            )
        frame = frames[graphs[0]]
        node = self._graphs[frame.f_code.co_filename].get(frame.f_lineno, _Node([], None))
        inner = itertools.takewhile(lambda line: is_library(line.file), self._lines(frames[: graphs[0]]))
        is_update = node.module is None and any(
            line_has_role(LibraryRole.OPTIMIZER, line) for line in node.lines
        )
        return define_stack(
            [*inner, *node.lines, *_around(node, caller)],
            self._torch.kind,
            _name(caller, node.module),
            Role.OPTIMIZER if is_update else Role.PLAIN if caller.role == Role.ENGINE else caller.role,
        )
