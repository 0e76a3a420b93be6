"""`whynan explain` on dumps that TensorFlow made."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import REFERENCE, TESTS, line_in, reporting
from tf_programs import PROGRAMS

from whynan import tfdbg

pytestmark = pytest.mark.xdist_group("dumps")
SCRIPT = TESTS / "tf_programs.py"


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    subprocess.run([sys.executable, SCRIPT, folder], check=True)
    return folder


def explained(path):
    outcome = reporting("explain", path)
    assert outcome.status == {"fault": 1, "unchecked": 2}.get(outcome.report["verdict"], 0)
    return outcome.report


def assert_found(report, **fields):
    assert report["verdict"] == "fault", report
    assert {name: report["findings"][0][name] for name in fields} == fields
    return report["findings"][0]


def gaps_of(report):
    return "\n".join(gap["what"] for gap in report["unwatched"])


@pytest.mark.parametrize("mode", ["CURT_HEALTH", "CONCISE_HEALTH", "FULL_HEALTH", "FULL_TENSOR"])
def test_reference_v2(mode):
    report = explained(REFERENCE / f"dump_v2_{mode}")
    finding = assert_found(report, name="log_p", op="log", cause="log-of-zero", phase="forward", step=1)
    assert [frame["line"] for frame in finding["stack"]] == [15, 24]
    assert finding["birth"]["index"] == ([1, 0] if mode == "FULL_TENSOR" else None)
    assert (len(report["findings"]), report["ignored"], report["unwatched"]) == (1, [], [])


@pytest.mark.parametrize("mode", ["NO_TENSOR", "SHAPE"])
def test_a_dump_with_no_values_is_unchecked(mode):
    assert explained(REFERENCE / f"dump_v2_{mode}")["verdict"] == "unchecked"


def test_reference_ring_blames_no_op():
    report = explained(REFERENCE / "dump_v2_FULL_HEALTH_ring")
    assert_found(report, cause="birth-not-recorded", op="unknown", name="", stack=[])
    assert len(report["findings"]) == 1 and "circular buffer" in gaps_of(report)


def test_reference_v1():
    assert_found(explained(REFERENCE / "dump_v1"), name="loop/quotient", op="div", step=7)
    assert_found(
        explained(REFERENCE / "dump_v1_two_devices"), name="root", cause="sqrt-of-negative", step=None
    )


@pytest.mark.parametrize(
    ("name", "how"), [(name, how) for name, label in PROGRAMS.items() for how in label.hows]
)
def test_programs(dumps, name, how):
    label, report = PROGRAMS[name], explained(dumps / f"{name}-{how}")
    assert report["verdict"] == label.verdict, report
    if label.verdict == "fault":
        finding = assert_found(report, **label.fields)
        assert label.line in (None, line_in(finding, SCRIPT))
        assert all(other["op"] != "input" for other in report["findings"][1:])


def test_loss_scaling_really_overflowed(dumps):
    assert explained(dumps / "keras_loss_scaling-graph-FULL_HEALTH")["ignored"]


@pytest.mark.parametrize("style", ["graph", "eager"])
def test_no_size_of_ring_gets_an_innocent_op_blamed(dumps, style):
    causes = set()
    for folder in dumps.glob(f"ring-log_of_zero_after_masks-{style}-*"):
        report = explained(folder)
        causes |= {(finding["cause"], finding["op"]) for finding in report["findings"][:1]}
        assert report["findings"] or "circular buffer" in gaps_of(report), folder
    assert causes == {("birth-not-recorded", "unknown"), ("log-of-zero", "log")}
    for folder in dumps.glob(f"ring-causal_mask-{style}-*"):
        assert explained(folder)["findings"] == [], folder


def test_sessions(dumps):
    assert explained(dumps / "session-healthy")["verdict"] == "healthy"
    bounded = explained(dumps / "session-bounded")
    assert bounded["verdict"] == "healthy" and "bounds" in gaps_of(bounded)
    for name in "gradient", "muted":
        assert_found(
            explained(dumps / f"session-{name}"), name="distance", cause="sqrt-gradient-at-zero", step=1
        )
    assert_found(explained(dumps / "session-fed"), name="x", cause="nan-in-input", phase="input", step=1)
    assert_found(explained(dumps / "session-counted"), op="input", step=1)
    assert_found(explained(dumps / "session-subset"), cause="birth-not-recorded", name="")


@pytest.mark.parametrize(
    ("name", "gap"),
    [
        ("lost-calls", "circular_buffer_size=-1"),
        ("lost-few_calls", "circular_buffer_size=-1"),
        ("lost-loop", "circular_buffer_size=-1"),
        ("session-no_result", "results that were not recorded"),
        ("session-no_update", "results that were not recorded"),
        ("session-counted_healthy", "only the NaN count"),
    ],
)
def test_a_dump_that_lacks_part_of_the_way_to_a_result_is_unchecked(dumps, name, gap):
    report = explained(dumps / name)
    assert report["verdict"] == "unchecked" and gap in gaps_of(report), report


def test_tensors_without_a_graph():
    for name, value in {"a": 1.0, "b": np.nan, "c": np.nan}.items():
        tfdbg.identity(np.float32([value]), name, ["file://dump"])
    assert_found(explained("dump"), name="b", op="unknown")


def damaged(suffix, change, dump="dump_v2_FULL_HEALTH"):
    file = next(Path(shutil.copytree(REFERENCE / dump, "dump")).rglob(f"*{suffix}"))
    file.unlink() if change is None else file.write_bytes(change(file.read_bytes()))
    return file, explained("dump")


def flipped(at):
    return lambda data: data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]


def test_what_came_before_a_torn_record_is_used():
    file, report = damaged("traces", lambda data: data[:-7])
    assert_found(report, name="log_p")
    assert f"{file} from byte 14" in gaps_of(report) and "torn" in gaps_of(report)


def test_a_bad_checksum_before_the_birth_blames_no_op():
    file, report = damaged("traces", flipped(300))
    assert_found(report, cause="birth-not-recorded")
    assert f"{file} from byte 2" in gaps_of(report) and "bad checksum" in gaps_of(report)


@pytest.mark.parametrize("suffix", ["metadata", "source_files", "stack_frames", "execution", "graphs"])
def test_a_missing_file_of_a_set(suffix):
    file, report = damaged(suffix, None)
    assert_found(report, name="log_p")
    assert f"{file}: cannot be read" in gaps_of(report)


def test_a_cut_v1_file_blames_no_later_op():
    file, report = damaged("quotient_0_DebugIdentity_1798216028839895", lambda data: data[:60], "dump_v1")
    assert_found(report, cause="birth-not-recorded")
    assert str(file) in gaps_of(report)


def test_a_summary_of_the_wrong_length_hides_the_rest():
    with tfdbg.V2Writer("dump") as writer:
        for value in [1.0, 0.0], [1.0, 0.0, 0.0], [1.0, 1.0]:
            writer.add(tfdbg.GraphTrace("graph", "op", 0, 2, np.array(value)))
    report = explained("dump")
    assert (report["verdict"], report["ops"]) == ("unchecked", 1)
    assert "traces from byte 1" in gaps_of(report) and "not a vector of 2 numbers" in gaps_of(report)


def test_of_two_runs_in_a_folder_the_latest_is_read():
    shutil.copytree(REFERENCE / "dump_v2_FULL_HEALTH", "dump")
    shutil.copytree(REFERENCE / "dump_v2_SHAPE", "dump", dirs_exist_ok=True)
    report = explained("dump")
    assert report["verdict"] == "unchecked" and "earlier runs" in gaps_of(report)
    assert_found(explained(min(Path("dump").glob("*.metadata"))), name="log_p")
