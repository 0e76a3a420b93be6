"""`whynan.watch`: the verdict on one block of code."""

from __future__ import annotations

import contextlib
import html
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from whynan import _core, _session
from whynan._core import recorder


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    source: str


@dataclass(frozen=True)
class Finding:
    """One harmful birth. The fields are those of a finding in the JSON report."""

    severity: str
    cause: str
    op: str
    phase: str
    step: int | None
    rank: int
    name: str
    stack: tuple[Frame, ...]
    harm: str
    explanation: str
    fix: str


class Run:
    """The report on a watched block: as it stands while the block runs, and final after it."""

    def __init__(self, since: _core.Mark) -> None:
        self._since = since
        self._final: _core.Report | None = None

    @property
    def verdict(self) -> str:
        """One of "healthy", "warning", "fault" and "unchecked"."""
        return str(self.to_dict()["verdict"])

    @property
    def findings(self) -> list[Finding]:
        """The root cause first."""
        return [_finding(found) for found in self.to_dict()["findings"]]

    def to_dict(self) -> dict[str, Any]:
        """All that `--json` writes."""
        return dict(json.loads(self._report().json()))

    def __repr__(self) -> str:
        return self._report().text().decode(errors="replace").rstrip()

    def _repr_html_(self) -> str:
        # In a frame with an origin of its own, the page and the notebook cannot touch each other.
        page = html.escape(self._report().html(self._since))
        style = "width: 100%; height: 720px; border: 0; resize: vertical"
        frame = f'title="whynan report" sandbox="allow-scripts" style="{style}"'
        return f'<iframe {frame} srcdoc="{page}"></iframe>'

    def _report(self) -> _core.Report:
        return self._final or recorder.report(self._since, True)


def _finding(found: dict[str, Any]) -> Finding:
    values = {field.name: found[field.name] for field in fields(Finding)}
    return Finding(**{**values, "stack": tuple(Frame(**frame) for frame in found["stack"])})


@contextlib.contextmanager
def watch(
    *,
    out: str | os.PathLike[str] | None = None,
    join: bool = False,
    level: str = "ops",
    max_trace_size: int | str = "",
    stop_on_fault: bool = False,
) -> Iterator[Run]:
    """Watches the calling thread, and the threads that it starts, for the length of a `with` block.

    The trace goes to `out`, or by default to the next folder in whynan-runs/. With `join`, a job's other
    ranks write to `out` too. Inside `whynan run` or another `watch`, the block joins that recording, with
    its folder and level, and still has a verdict of its own.
    """
    if level not in _core.Level.__members__:
        raise ValueError(f"level must be 'sentinel', 'ops' or 'full', not {level!r}")
    outer = _session.current
    session = outer or _session.Session(
        _core.create_run_folder(Path(out) if out else "", join).absolute(), "", level, str(max_trace_size)
    )
    if outer is None:
        session.begin()
    run = Run(recorder.mark())
    outer_stop = session.stop_since
    if stop_on_fault:
        session.stop_since = run._since
    try:
        yield run
    except Exception:
        recorder.crashed()
        raise
    finally:
        session.stop_since = outer_stop
        session.end() if outer is None else session.settle()
        run._final = recorder.report(run._since, False)
