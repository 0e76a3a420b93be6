"""Watches each test of a `pytest --whynan` run."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Generator
from pathlib import Path

import pytest

from whynan import _core
from whynan._session import StoppedOnFault
from whynan._watch import Run, watch_with


class Watcher:
    def __init__(self, config: pytest.Config) -> None:
        try:
            self._settings = _core.Settings({}, config.rootpath)
        except _core.Error as error:
            raise pytest.UsageError(f"whynan: {error}") from None
        self._traces: Path | None = None

    @pytest.fixture(scope="session", autouse=True)
    def _whynan_traces(self, tmp_path_factory: pytest.TempPathFactory) -> None:
        # pytest clears out the folders of its older runs, and gives each xdist worker its own.
        self._traces = tmp_path_factory.getbasetemp()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if item.get_closest_marker("no_whynan"):
            return (yield)
        name = re.sub(r"\W", "_", item.name, flags=re.ASCII)[:40]
        folder = tempfile.mkdtemp(prefix=f"whynan-{name}-", dir=self._traces)
        run: Run | None = None
        try:
            with watch_with(self._settings, folder) as run:
                yield
        except StoppedOnFault:
            if run is None or not _is_notable(run):
                raise
        except BaseException:
            # The test's own failure stands, and the report may explain it.
            if run is not None and _is_notable(run):
                item.add_report_section("call", "whynan", repr(run))
            raise
        finally:
            if run is None or not run.findings:
                shutil.rmtree(folder, ignore_errors=True)
        if run.verdict == "fault":
            pytest.fail(repr(run), pytrace=False)
        if _is_notable(run):
            item.warn(pytest.PytestWarning(repr(run)))


def _is_notable(run: Run) -> bool:
    report = run.to_dict()
    # A test that uses no framework has just the one blind spot: that no op was seen.
    uses_no_framework = report["ops"] == 0 and len(report["unwatched"]) == 1
    return bool(report["findings"]) or (report["verdict"] == "unchecked" and not uses_no_framework)
