"""`whynan.watch`: the verdict on one block of code."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields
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
    """A harmful birth, a line that loses digits, or bad training. It has the keys of a JSON finding."""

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
    error: dict[str, Any] | None = field(default=None, hash=False)
    chart_step: int | None = None
    iteration: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()
    spread: dict[str, Any] | None = field(default=None, hash=False)
    evidence: str = "observed"
    birth: dict[str, Any] = field(default_factory=dict, hash=False)
    path: tuple[dict[str, Any], ...] = field(default=(), hash=False)
    experiment: str | None = None
    rows: tuple[int, ...] = ()
    dataset_indices: tuple[int, ...] = ()
    growth: dict[str, Any] | None = field(default=None, hash=False)
    reproducer: str | None = None
    last_good: str | None = None
    first_bad: str | None = None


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
        return _findings_in(self._report())

    def to_dict(self) -> dict[str, Any]:
        """All that `--json` writes."""
        return dict(json.loads(self._report().json()))

    def __repr__(self) -> str:
        return self._report().text().decode(errors="replace").rstrip()

    def _repr_html_(self) -> str:
        import html  # late, since the program may have a module of this name

        # In a frame with an origin of its own, the page and the notebook cannot touch each other.
        page = html.escape(self._report().html(self._since))
        style = "width: 100%; height: 720px; border: 0; resize: vertical"
        frame = f'title="whynan report" sandbox="allow-scripts" style="{style}"'
        return f'<iframe {frame} srcdoc="{page}"></iframe>'

    def _report(self) -> _core.Report:
        return self._final or recorder.report(self._since, True)


def _finding(found: dict[str, Any]) -> Finding:
    given = {key.name: found[key.name] for key in fields(Finding) if key.name in found}
    values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
    values["stack"] = tuple(Frame(**frame) for frame in found["stack"])
    return Finding(**values)


def _findings_in(report: _core.Report) -> list[Finding]:
    return [_finding(found) for found in json.loads(report.json())["findings"]]


class _Listener:
    """Hands each finding of a block to the program's function."""

    def __init__(self, since: _core.Mark, on_finding: Callable[[Finding], object]) -> None:
        self._live = _core.LiveFindings(since)
        self._on_finding = _core.as_callback(on_finding)
        self._due: deque[Finding] = deque()  # those after one at which the function raised wait here
        self._process = os.getpid()
        self._turn = threading.RLock()
        self._is_telling = False

    def __call__(self) -> None:
        self._tell(self._live.take, False)

    def finish(self, report: _core.Report) -> None:
        self._tell(lambda: self._live.take_rest(report), True)

    def _tell(self, take: Callable[[], _core.Report | None], waits: bool) -> None:
        # A fork's findings come with the block's final report.
        if self._process != os.getpid() or not self._turn.acquire(waits):
            return
        was_telling, self._is_telling = self._is_telling, True
        try:
            if was_telling:  # the function itself has run an op
                return
            if (report := take()) is not None:
                self._due += _findings_in(report)
            while self._due:
                self._on_finding(self._due.popleft())
        finally:
            self._is_telling = was_telling
            self._turn.release()


def _as_text(value: object) -> str:
    """An argument as its flag would spell it."""
    if isinstance(value, range) and value:
        ascending = value if value.step > 0 else value[::-1]
        return f"{ascending[0]}-{ascending[-1]}" + (f"/{ascending.step}" if ascending.step > 1 else "")
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(_as_text(item) for item in value)
    return str(value)


@contextlib.contextmanager
def watch(
    *,
    out: str | os.PathLike[str] | None = None,
    join: bool = False,
    level: str | None = None,
    max_trace_size: int | str | None = None,
    stop_on_fault: bool | None = None,
    steps: int | str | Iterable[int | str | range] | None = None,
    modules: str | Iterable[str] | None = None,
    skip_modules: str | Iterable[str] | None = None,
    on_finding: Callable[[Finding], object] | None = None,
) -> Iterator[Run]:
    """Watches the program for the length of a `with` block.

    The trace goes to `out`, or by default to the next folder in whynan-runs/. With `join`, a job's other
    ranks write to `out` too. The other arguments are the flags of `whynan run`; one that is None comes from
    [tool.whynan] of the nearest pyproject.toml. Inside `whynan run` or another `watch`, the block joins that
    recording, with its folder, level, cap and filters, and still has a verdict of its own.

    `on_finding` is called once with each finding, soon after it is made. What it raises reaches the program.
    """
    if on_finding is not None and not callable(on_finding):
        raise ValueError("on_finding: give a function that takes a Finding")
    paths = {"modules": modules, "skip_modules": skip_modules}
    for name, value in paths.items():
        if isinstance(value, Iterable) and not isinstance(value, str):
            paths[name] = value = list(value)
        if value is not None and not (isinstance(value, Iterable) and all(isinstance(v, str) for v in value)):
            raise ValueError(f"{name}: give the modules' paths as strings, such as 'encoder.layers.0'")
    arguments = {"level": level, "max_trace_size": max_trace_size, "steps": steps, **paths}
    given = {name: _as_text(value) for name, value in arguments.items() if value is not None}
    if stop_on_fault is not None:
        given["stop_on_fault"] = "true" if stop_on_fault else "false"
    with watch_with(_core.Settings(given, None if _session.current else "."), out, join, on_finding) as run:
        yield run


@contextlib.contextmanager
def watch_with(
    settings: _core.Settings,
    out: str | os.PathLike[str] | None,
    join: bool = False,
    on_finding: Callable[[Finding], object] | None = None,
) -> Iterator[Run]:
    outer = _session.current
    session = outer or _session.Session(
        _core.create_run_folder(Path(out) if out else "", join).absolute(), "", settings
    )
    if outer is None:
        session.begin()
    session.catch_up()
    run = Run(recorder.mark())
    outer_stop = session.stop_since
    if settings.stop_on_fault:
        session.stop_since = run._since
    listener = _Listener(run._since, on_finding) if on_finding is not None else None
    if listener is not None:
        session.listeners.append(listener)
    try:
        yield run
    except Exception:
        session.catch_up()
        recorder.crashed()
        raise
    finally:
        session.stop_since = outer_stop
        if listener is not None:
            session.listeners.remove(listener)
        session.end() if outer is None else session.settle()
        run._final = recorder.report(run._since, False)
        if listener is not None:
            listener.finish(run._final)
