"""`pytest --whynan`. pytest loads this for every run, so it stands outside whynan and imports none of it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("whynan").addoption(
        "--whynan", action="store_true", help="Fail a test in which a NaN or an infinity does harm."
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_whynan: do not watch this test under --whynan.")
    if config.getoption("whynan"):
        from whynan import _pytest

        config.pluginmanager.register(_pytest)
