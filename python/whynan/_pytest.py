"""The plugin that watches each test of a `pytest --whynan` run."""

from __future__ import annotations

import contextlib
import re
import shutil
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from whynan import _core
from whynan._session import StoppedOnFault
from whynan._watch import Run, watch_with

_SETTINGS = pytest.StashKey[_core.Settings]()
_TRACES = pytest.StashKey[Path]()
_TEST = pytest.StashKey["_Test"]()
# These run before there is a folder for traces.
_OWN_FIXTURES = ("pytestconfig", "tmp_path_factory", "_whynan_traces")


def pytest_configure(config: pytest.Config) -> None:
    try:
        config.stash[_SETTINGS] = _core.Settings({}, config.rootpath)
    except _core.Error as error:
        raise pytest.UsageError(f"whynan: {error}") from None


@pytest.fixture(scope="session", autouse=True)
def _whynan_traces(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> None:
    # pytest clears out the folders of its older runs, and gives each xdist worker its own.
    pytestconfig.stash[_TRACES] = tmp_path_factory.getbasetemp()


class _Test:
    """One test's recording. Its set-up and its body get one verdict, and its teardown another."""

    def __init__(self, item: pytest.Item) -> None:
        self.is_watched = item.get_closest_marker("no_whynan") is None
        self._item = item
        self._folder = ""
        self._has_findings = False
        # It lasts for the whole test, since a fixture's own `watch` block joins it.
        self._recording = contextlib.ExitStack()
        self._block = contextlib.ExitStack()
        self._run: Run | None = None

    def watch(self) -> None:
        """From now until the next verdict."""
        config = self._item.config
        if not self._folder:
            name = re.sub(r"\W", "_", self._item.name, flags=re.ASCII)[:40]
            self._folder = tempfile.mkdtemp(prefix=f"whynan-{name}-", dir=config.stash.get(_TRACES, None))
            self._recording.enter_context(watch_with(config.stash[_SETTINGS], self._folder))
        if self._run is None:
            self._run = self._block.enter_context(watch_with(config.stash[_SETTINGS], None))

    def judge(self, when: str, error: BaseException | None = None) -> None:
        """Fails the test for a fault, unless `error` does that already."""
        __tracebackhide__ = True
        run, self._run = self._run, None
        if run is None:
            return
        self._block.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)
        report = run.to_dict()
        self._has_findings = self._has_findings or bool(report["findings"])
        may_fail = error is None or isinstance(error, StoppedOnFault | pytest.skip.Exception)
        if report["verdict"] == "fault" and may_fail:
            raise pytest.fail.Exception(repr(run), pytrace=False) from None
        if error is not None:
            # The test's own failure stands, and the report may explain it.
            if report["findings"]:
                self._item.add_report_section(when, "whynan", repr(run))
            return
        # A test that uses no framework has just the one blind spot: that no op was seen.
        has_gap = len(report["unwatched"]) > 1 and when != "teardown"
        if report["verdict"] != "healthy" and (report["ops"] > 0 or has_gap):
            self._item.warn(pytest.PytestWarning(repr(run)))

    def end(self) -> None:
        self._block.close()
        self._recording.close()
        if self._folder and not self._has_findings:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder, self._run = "", None

    def judged(self, when: str, goes_on: bool = False) -> Generator[None, Any, Any]:
        """The body of a hook's wrapper. With `goes_on`, the verdict waits unless the hook fails."""
        __tracebackhide__ = True
        try:
            result = yield
        except BaseException as error:
            self.judge(when, error)
            raise
        if not goes_on:
            self.judge(when)
        return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, Any]:
    test = item.config.stash[_TEST] = _Test(item)
    try:
        return (yield)
    finally:
        del item.config.stash[_TEST]
        test.end()


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
    __tracebackhide__ = True

    def watch_if_due() -> _Test | None:
        test = request.config.stash.get(_TEST, None)
        # Other tests use a fixture of a wider scope too, so one test's marker does not hold for it.
        if test is None or not (test.is_watched or request.scope != "function"):
            return None
        test.watch()
        return test

    test = None if request.fixturename in _OWN_FIXTURES else watch_if_due()
    try:
        if test is None or test.is_watched:
            return (yield)
        return (yield from test.judged("setup"))
    finally:
        if test is not None:
            request.addfinalizer(watch_if_due)  # the last to be added is the first to run
            if not test.is_watched:
                test.end()


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    yield from item.config.stash[_TEST].judged("setup", goes_on=True)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    test = item.config.stash[_TEST]
    if test.is_watched:
        test.watch()
    yield from test.judged("call")


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    yield from item.config.stash[_TEST].judged("teardown")
