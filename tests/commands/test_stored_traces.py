"""The traces that each release stored open whole. Add a folder for each release, and never change one."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from harness import TESTS, command, reporting

STORED = sorted((TESTS / "stored_traces").glob("*/*/trace"))
each_trace = pytest.mark.parametrize("trace", STORED, ids=lambda path: "-".join(path.parts[-3:-1]))
# The wording of a report may change, and its paths follow the folder.
FACTS = [
    "severity",
    "cause",
    "op",
    "phase",
    "step",
    "rank",
    "ranks",
    "spread",
    "name",
    "stack",
    "birth",
    "growth",
]


def as_stored(found, stored):
    """`found` without the keys that later releases add."""
    if isinstance(stored, dict):
        return {key: as_stored(found[key], value) for key, value in stored.items()}
    if isinstance(stored, list):
        return [as_stored(*pair) for pair in zip(found, stored, strict=True)]
    return found


def facts(report):
    totals = {key: report[key] for key in ("verdict", "ops", "steps", "ranks", "cut_short", "program_status")}
    findings = [{key: finding[key] for key in FACTS} for finding in report["findings"]]
    return {**totals, "unwatched": len(report["unwatched"]), "findings": findings}


def test_the_traces_are_there():
    assert len(STORED) >= 2


@each_trace
def test_the_verdict(trace):
    stored = json.loads((trace.parent / "report.json").read_text())
    report = reporting("explain", trace).report
    assert as_stored(facts(report), facts(stored)) == facts(stored)
    if stored["findings"][0]["reproducer"]:
        assert Path(report["findings"][0]["reproducer"]).is_file()


@each_trace
@pytest.mark.parametrize("table", ["events", "sites", "processes"])
def test_every_row(trace, table):
    assert command("export", trace, "--to", "parquet", "-o", "tables").status == 0
    stored = pq.read_table(trace.parent / "tables" / table)
    found = pq.read_table(f"tables/{table}", columns=stored.column_names)
    assert len(stored) > 0
    # As text, since NaN differs from itself.
    assert sorted(map(repr, found.to_pylist())) == sorted(map(repr, stored.to_pylist()))
