"""TensorFlow's summary ops, and TensorBoard's event files. A summary is a serialized Summary message."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whynan import _core
from whynan._health import borrow
from whynan._tensors import as_array, as_strings, checked, integer, to_array, to_tensor

__all__ = [
    "Event",
    "EventFile",
    "EventWriter",
    "Histogram",
    "Value",
    "histogram",
    "merge",
    "read_events",
    "scalar",
]


@checked
def scalar(tags: Any, values: Any) -> bytes:
    """ScalarSummary: one value for each tag. Both have the same shape."""
    return _core.scalar_summary(_core.Tensor.of_strings(*as_strings(tags)), to_tensor(values))


@checked
def histogram(tag: str | bytes, values: Any) -> bytes:
    """HistogramSummary. A NaN or an infinity among the values is a ValueError."""
    shape, tags = as_strings(tag)
    if shape != ():
        raise ValueError("tags must be scalar")
    return _core.histogram_summary(tags, *borrow(as_array(values)))


@checked
def merge(summaries: Any) -> bytes:
    """MergeSummary, of any nesting of summaries. A repeated tag is a ValueError, unless it is empty."""
    return _core.merge_summary(_flattened(summaries))


def _flattened(summaries: Any) -> list[Any]:
    if isinstance(summaries, list) and set(map(type, summaries)) <= {bytes}:
        return summaries
    if isinstance(summaries, str | bytes) or hasattr(summaries, "shape"):
        return as_strings(summaries)[1]
    return [summary for part in summaries for summary in _flattened(part)]


class EventWriter:
    """Writes a new event file in `folder`. Each call writes at once: there is nothing to flush or close."""

    @checked
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._writer = _core.EventWriter(folder)
        self.path: Path = self._writer.path

    @checked
    def add_summary(self, summary: bytes, step: int = 0, wall_time: float | None = None) -> None:
        when = time.time() if wall_time is None else wall_time
        self._writer.add(when, integer("step", step), b"".join(_flattened(summary)), b"")

    @checked
    def add_graph(self, graph_def: bytes) -> None:
        self._writer.add(time.time(), 0, b"", graph_def)


@dataclass(frozen=True)
class Histogram:
    min: float
    max: float
    num: float
    sum: float
    sum_squares: float
    bucket_limit: list[float]
    bucket: list[float]


@dataclass(frozen=True)
class Value:
    """At most one of the last three is set."""

    tag: str
    plugin: str
    simple_value: float | None
    tensor: Any
    histogram: Histogram | None


@dataclass(frozen=True)
class Event:
    wall_time: float
    step: int
    file_version: str
    graph_def: bytes
    values: list[Value]


@dataclass(frozen=True)
class EventFile:
    events: list[Event]
    problems: list[str]


@checked
def read_events(path: str | os.PathLike[str]) -> EventFile:
    """The events of one file, up to any damage, which is named in `problems`."""
    if not os.path.isfile(path):
        raise ValueError(f"{path}: not a file; give one event file")
    events, problems = _core.read_events(path, to_array)
    return EventFile([_event(*event) for event in events], problems)


def _event(wall_time: float, step: int, file_version: str, graph_def: bytes, values: list[Any]) -> Event:
    decoded = [
        Value(tag, plugin, simple, tensor, counts and Histogram(*counts))
        for tag, plugin, simple, tensor, counts in values
    ]
    return Event(wall_time, step, file_version, graph_def, decoded)
