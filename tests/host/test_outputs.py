"""No output option loses a file, leaves half of one, or fails only after the work."""

import json
import os
import resource
import shutil
import stat
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import TESTS, TIMEOUT, WHYNAN, command

import whynan

TRACE = next(path.parent for path in sorted(TESTS.glob("stored_traces/*/*/trace/repro-1")))
# Each ends in the option that takes the file.
FILE_WRITERS = {
    "run": ["run", "--json"],
    "explain": ["explain", TRACE, "--json"],
    "scan": ["scan", "a.npy", "--json"],
    "diff": ["diff", "a.npy", "b.npy", "--json"],
    "report": ["report", "a.npy", "-o"],
    "instrument": ["instrument", "model.onnx", "-o"],
    "strip": ["strip", "model.onnx", "-o"],
}
each_writer = pytest.mark.parametrize("writer", FILE_WRITERS)
each_export = pytest.mark.parametrize("kind", ["tensorboard", "tfdbg2", "parquet"])


@pytest.fixture(autouse=True)
def _inputs(_in_scratch_folder):
    np.save("a.npy", np.ones(4))
    np.save("b.npy", np.ones(4))
    Path("train.py").write_text("open('ran', 'w')")
    Path("config.json").write_text('{"verdict": "mine", "layers": 12}')
    Path("index.html").write_text("<!doctype html><title>whynan</title>My notes")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        main (float[100] x) => (float[100] y) { y = Div(x, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(100, np.float32), "w"))
    onnx.save(model, "model.onnx")
    onnx.save(model, "split.onnx", save_as_external_data=True, location="split.data", size_threshold=0)


def write(writer, out, **options):
    program = ["--", "touch", "ran"] if writer == "run" else []
    return command(*FILE_WRITERS[writer], out, *program, **options)


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused(outcome, message, before):
    assert outcome.status == 2 and message in outcome.stderr, outcome
    assert outcome.stdout == "" and contents() == before


def small_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))


@each_writer
def test_a_file_of_another_kind_is_kept(writer):
    Path("link").symlink_to("config.json")
    before = contents()
    for out in "train.py", "config.json", "index.html", "split.data", "link":
        assert_refused(write(writer, out), f"{out}: cannot be written: it is there already", before)


@each_writer
def test_a_path_that_cannot_be_written_is_refused_before_the_work(writer):
    Path("loop").symlink_to("loop")
    before = contents()
    for out in ".", "train.py/x", "/proc/x", "loop", "x" * 300, "/dev/stdin":
        with open("train.py") as stdin:
            assert_refused(write(writer, out, stdin=stdin), f"{out}: cannot be written", before)


@each_writer
def test_an_empty_file_or_our_own_is_replaced_behind_its_link_and_keeps_its_mode(writer):
    Path("real").touch(0o640)
    Path("link").symlink_to("real")
    for _ in range(2):
        inode = os.stat("real").st_ino
        assert "cannot" not in write(writer, "link").stderr
        assert os.stat("real").st_ino != inode and os.stat("real").st_size > 0
    assert Path("link").is_symlink() and stat.S_IMODE(os.stat("real").st_mode) == 0o640


@pytest.mark.parametrize("writer", [name for name in FILE_WRITERS if name != "run"])
def test_a_full_disk_keeps_the_earlier_output(writer):
    write(writer, "out")
    before = contents()
    for out in "out", "new":
        outcome = write(writer, out, preexec_fn=small_files)
        assert outcome.status != 0 and contents() == before, outcome


@pytest.mark.parametrize(
    "words",
    [
        ["run", "--json", "train.py", "config.json"],
        ["run", "--json", "train.py"],
        ["run", "--json", "train.py", "--epochs", "3"],
        ["scan", "--json", "a.npy", "b.npy"],
        ["diff", "--json", "a.npy", "b.npy"],
    ],
)
def test_json_taken_for_a_switch(words):
    before = contents()
    assert_refused(command(*words), "--json takes the file to write the report to", before)


def test_an_input_is_kept_under_any_name_even_if_it_is_of_the_right_kind():
    write("scan", "r.json")
    os.link("r.json", "hard.json")
    os.link("model.onnx", "hard.onnx")
    shutil.copytree(TRACE, "trace")
    Path("trace/empty").touch()
    before = contents()
    for words in (
        ["run", "--json", "hard.json", "train.py", "r.json"],
        ["run", "--json", "trace/../r.json", "train.py", "--baseline=r.json"],
        ["run", "--json", "new.json", "train.py", "--results", "./new.json"],
        ["strip", "model.onnx", "-o", "hard.onnx"],
        ["strip", "split.onnx", "-o", "split.data"],
        ["explain", "trace", "--json", "trace/empty"],
        ["export", "trace", "--to", "tfdbg2", "-o", "trace/"],
    ):
        assert_refused(command(*words), "it is also an input", before)


def test_instrument_keeps_a_model_that_it_did_not_write():
    before = contents()
    assert_refused(write("instrument", "split.onnx"), "is not an instrumented ONNX model", before)
    for options in ["--op", "Nothing"], []:
        assert command("instrument", "model.onnx", "-o", "out.onnx", *options).status == 0


def test_a_folder_that_is_made_does_not_lead_back_to_a_file():
    config = Path("config.json").read_text()
    assert "is there already" in write("run", "new/../config.json").stderr
    assert Path("config.json").read_text() == config


def test_a_report_may_go_into_the_folder_that_it_is_about():
    for _ in range(2):
        assert command("scan", ".", "--json", "r.json").status == 0
    command("run", "--out", "new/trace", "--json", "new/trace/r.json", "--", "true")
    command("run", "--json", "results/r.json", "--", "mkdir", "results")
    for report in "new/trace/r.json", "results/r.json":
        assert json.loads(Path(report).read_text())["program_status"] == 0


def test_a_file_that_the_program_made_meanwhile_is_kept():
    outcome = command("run", "--json", "r.json", "--", "sh", "-c", "echo accuracy >r.json")
    assert "r.json: cannot be written: it is there already" in outcome.stderr
    assert Path("r.json").read_text() == "accuracy\n"


def test_streams_are_written_as_they_are():
    lines = """
        set -e
        "$0" scan a.npy --json /dev/null
        "$0" scan a.npy --json >(cat >piped); wait $!
        mkfifo fifo; cat fifo >named & "$0" scan a.npy --json fifo; wait $!
        echo first >log; "$0" report a.npy -o /dev/stdout >>log
        "$0" strip model.onnx -o /dev/fd/3 3>copy.onnx
    """
    subprocess.run(["bash", "-c", lines, WHYNAN], check=True, timeout=TIMEOUT)
    assert json.loads(Path("piped").read_text()) == json.loads(Path("named").read_text())
    assert Path("log").read_text().startswith("first\n<!doctype html>")
    assert onnx.load("copy.onnx").graph.node[0].op_type == "Div"
    assert "No space left" in write("scan", "/dev/full").stderr


def test_a_models_side_file_replaces_nothing_and_comes_with_it_or_not_at_all():
    Path("taken").mkdir()
    Path("taken/split.data").write_text("other weights")
    before = contents()
    assert_refused(command("strip", "split.onnx", "-o", "taken/m.onnx"), "not the model's external", before)

    def room_for_the_model_alone():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))

    assert os.path.getsize("split.onnx") < 300 < os.path.getsize("split.data")
    outcome = command("strip", "split.onnx", "-o", "new/m.onnx", preexec_fn=room_for_the_model_alone)
    assert outcome.status != 0 and contents() == before


@each_export
def test_an_export_is_whole_or_absent(kind):
    Path("empty").mkdir()
    before = contents()
    for out in "new/logs", "empty":
        outcome = command("export", TRACE, "--to", kind, "-o", out, preexec_fn=small_files)
        assert outcome.status != 0 and contents() == before, outcome
    assert_refused(command("export", TRACE, "--to", kind, "-o", "train.py"), "cannot be written", before)


def test_a_trace_folder_that_cannot_be_written_is_refused_before_the_program():
    Path("mine").mkdir()
    Path("mine/unwatched.txt").write_text("films")
    before = contents()
    for out in "train.py", "train.py/trace", "/proc", "mine":
        assert_refused(command("run", "--out", out, "train.py"), f"{out}: cannot be written", before)
        with pytest.raises(OSError, match="cannot be written"), whynan.watch(out=out):
            pytest.fail("the block ran")
    assert_refused(command("run", "--out", "x", "--json", "x", "train.py"), "a path each", before)
    assert_refused(command("serve", "--port", "0", "--out", "/proc"), "cannot be written", before)


def test_cleaning_spares_the_users_files_in_a_reproducer():
    shutil.copytree(TRACE, "runs/0001")
    mine = [Path("runs/0001/repro-1/my_fix.py"), Path("runs/0001/unwatched.txt")]
    for path in mine:
        path.write_text("mine")
    assert command("runs", "runs", "--clean", "--keep", "0").status == 0
    assert sorted(path for path in Path("runs").rglob("*") if path.is_file()) == mine
