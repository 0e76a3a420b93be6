"""The plugin that watches each test of a `pytest --whynan` run."""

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

_SETTINGS = pytest.StashKey[_core.Settings]()
_TRACES = pytest.StashKey[Path]()


def pytest_configure(config: pytest.Config) -> None:
    try:
        config.stash[_SETTINGS] = _core.Settings({}, config.rootpath)
    except _core.Error as error:
        raise pytest.UsageError(f"whynan: {error}") from None


@pytest.fixture(scope="session", autouse=True)
def _whynan_traces(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> None:
    # pytest clears out the folders of its older runs, and gives each xdist worker its own.
    pytestconfig.stash[_TRACES] = tmp_path_factory.getbasetemp()


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    if item.get_closest_marker("no_whynan"):
        return (yield)
    name = re.sub(r"\W", "_", item.name, flags=re.ASCII)[:40]
    folder = tempfile.mkdtemp(prefix=f"whynan-{name}-", dir=item.config.stash.get(_TRACES, None))
    run: Run | None = None
    try:
        with watch_with(item.config.stash[_SETTINGS], folder) as run:
            yield
    except BaseException as error:
        if run is None or not run.findings:
            raise
        # The test's own failure stands, and the report may explain it.
        if not (isinstance(error, StoppedOnFault) and run.verdict == "fault"):
            item.add_report_section("call", "whynan", repr(run))
            raise
    finally:
        if run is None or not run.findings:
            shutil.rmtree(folder, ignore_errors=True)
    report = run.to_dict()
    if report["verdict"] == "fault":
        pytest.fail(repr(run), pytrace=False)
    # A test that uses no framework has just the one blind spot: that no op was seen.
    if report["verdict"] != "healthy" and (report["ops"] > 0 or len(report["unwatched"]) > 1):
        item.warn(pytest.PytestWarning(repr(run)))
