"""`whynan.load`: the nodes and tensors of a trace or a tfdbg dump. See docs/inspect.md."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from whynan import _core
from whynan._watch import Frame

_ANY_DEPTH = 2**31 - 1


@dataclass(frozen=True, slots=True)
class RecordedNode:
    """A node of a graph, or one eager op at one call stack. The stack is innermost first."""

    name: str
    op: str | None
    device: str | None
    stack: tuple[Frame, ...]


@dataclass(frozen=True, slots=True)
class Link:
    """An input or a consumer. `slot` is that of the tensor between the two nodes.

    `node` is None for a value that no recorded op made.
    """

    node: str | None
    slot: int
    control: bool
    depth: int


@dataclass(frozen=True, slots=True)
class ModuleError:
    """How far a module's output was from its value in a wider type, as a share of that."""

    name: str
    phase: str
    error: float


@dataclass(frozen=True, slots=True)
class RecordedTensor:
    """One output, at one time. What was not recorded is None.

    `largest` (a magnitude), `min`, `max`, `mean` and `deviation` describe the finite values.
    """

    number: int
    node: str
    slot: int
    debug_op: str | None
    device: str | None
    step: int | None
    run: int | None
    timestamp: int | None
    has_values: bool
    dtype: str | None
    shape: tuple[int, ...] | None
    has_inf_or_nan: bool | None
    count: int | None
    nan: int | None
    neg_inf: int | None
    pos_inf: int | None
    negative: int | None
    zero: int | None
    positive: int | None
    largest: float | None
    min: float | None
    max: float | None
    mean: float | None
    deviation: float | None


@contextmanager
def _bad_types_as_values() -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise ValueError(f"a bad argument: {error}") from None


class Recording:
    """A trace or a dump, from `load`. It holds the nodes; each request for tensors reads the files."""

    def __init__(self, native: _core.Recording) -> None:
        self._native = native

    @property
    def kind(self) -> str:
        """One of "trace", "tfdbg1" and "tfdbg2"."""
        return self._native.kind

    @property
    def notes(self) -> list[str]:
        """What is missing or damaged, as far as the files have been read."""
        return self._native.notes()

    def module_errors(self) -> list[ModuleError]:
        """In the order in which they ran. It needs `--level shadow`, or a finding by rounding."""
        return [ModuleError(*row) for row in self._native.module_errors()]

    @_bad_types_as_values()
    def nodes(self, pattern: str = "") -> list[str]:
        """The names in which the regex finds a match."""
        return self._native.node_names(pattern)

    @_bad_types_as_values()
    def node(self, name: str) -> RecordedNode:
        """Here and elsewhere, an end of a name after a slash will do if no other node has it."""
        name, op, device, frames = self._native.node(name)
        return RecordedNode(name, op, device, tuple(Frame(*frame) for frame in frames))

    def inputs(self, node: str, depth: int | None = 1, control: bool = False) -> list[Link]:
        """A tree in the order of printing, in which each node is expanded once. None is any depth."""
        return self._links(node, True, depth, control)

    def consumers(self, node: str, depth: int | None = 1, control: bool = False) -> list[Link]:
        """As `inputs`, but downstream."""
        return self._links(node, False, depth, control)

    @_bad_types_as_values()
    def tensors(
        self,
        node: str | None = None,
        slot: int | None = None,
        debug_op: str | None = None,
        *,
        step: int | None = None,
        run: int | None = None,
        pattern: str = "",
        filter: str = "",
        limit: int | None = None,
    ) -> list[RecordedTensor]:
        """In the order of recording. `filter` is has_inf_or_nan, has_nan, has_inf or unknown."""
        selection = _core.Selection(node, slot, debug_op or "", step, run, pattern, filter)
        rows = self._native.tensors(selection, sys.maxsize if limit is None else limit)
        return [RecordedTensor(*row) for row in rows]

    @_bad_types_as_values()
    def values(
        self,
        node: str,
        slot: int = 0,
        debug_op: str | None = None,
        *,
        step: int | None = None,
        run: int | None = None,
    ) -> list[Any]:
        """A NumPy array for each time that the elements were dumped; ValueError if they never were.

        With `debug_op`, it is what that op stored, such as a summary's vector. An uninitialised tensor is a
        `whynan.tfdbg.Uninitialized`, and one of a type that NumPy lacks is None.
        """
        from whynan._tensors import to_array  # which imports NumPy

        return self._native.values(_core.Selection(node, slot, debug_op or "", step, run), to_array)

    @_bad_types_as_values()
    def _links(self, node: str, upstream: bool, depth: int | None, control: bool) -> list[Link]:
        if depth is not None and depth < 1:
            raise ValueError(f"depth must be positive or None, not {depth}")
        return [Link(*row) for row in self._native.links(node, upstream, depth or _ANY_DEPTH, control)]


def load(path: str | os.PathLike[str], validate: bool = True) -> Recording:
    """Opens a whynan trace, the latest of a folder of them, or a tfdbg v1 or v2 dump.

    Raises ValueError for anything else and, with `validate`, for a dump that contradicts its own graph.
    """
    with _bad_types_as_values():
        native = _core.Recording.open(path)
    if validate:
        native.check_order()
    return Recording(native)
