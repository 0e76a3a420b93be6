"""A trace keeps no argument, and what holds the user's data is the user's alone."""

import os
import stat
import sys
from pathlib import Path

import onnx
import pytest
from harness import command, run, script
from wire import field, frame

import whynan
from whynan import tfdbg

SECRET = "made-up-9f3a7c"
FAULT = """
    import os
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    out = model(torch.tensor([[1234567.0, 81.5]]))
    ((out * 0).sum() / (out * 0).sum()).backward()
    optimizer.step()
    print(os.umask(0))
    raise RuntimeError(os.environ.get("API_KEY"))
"""


@pytest.fixture(autouse=True)
def _open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def open_to_others(folder):
    paths = list(Path(folder).rglob("*"))
    assert paths
    return [path for path in paths if mode_of(path) & 0o077]


def holding_the_secret():
    return [path for path in Path().rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def listed_command():
    return command("runs").stdout.splitlines()[-1].rpartition("  ")[2]


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["train.py", SECRET, f"-p{SECRET}"], "python train.py (+2 words)"),
        (["train.py", f"https://me:{SECRET}@example.com/a.py"], "python train.py (+1 word)"),
        (["--", "sh", "-c", f"KEY={SECRET} true train.py"], "sh (+2 words)"),
        (["--", sys.executable, "-c", f"key = '{SECRET}'"], "python (+2 words)"),
        (["--", "env", f"KEY={SECRET}", sys.executable, "train.py"], "env train.py (+2 words)"),
        (["--", "true", f"{SECRET}.py"], "true (+1 word)"),
        (["--", f"KEY={SECRET}", "true"], "(+2 words)"),
        (["--", SECRET], "(+1 word)"),
    ],
)
def test_no_argument_is_stored(words, shown):
    Path("train.py").touch()
    run(*words)
    assert holding_the_secret() == []
    assert listed_command() == shown.replace("python", Path(sys.executable).name)


def test_a_fault_shows_no_secret_anywhere_and_is_private_in_a_folder_that_is_not():
    Path("trace").mkdir(0o777)
    outcome = run("--out", "trace", script(FAULT), "--hf-token", SECRET, env={"API_KEY": SECRET})
    assert outcome.report["verdict"] == "fault" and outcome.stdout == "0\n"
    assert Path("trace/repro-1/batch.safetensors").exists()
    assert open_to_others("trace") == [] and mode_of("trace") == 0o777

    for words in (
        ["runs", "."],
        ["explain", "trace"],
        ["inspect", "trace", "-c", "info", "-c", "lt", "-c", "ls"],
        ["diff", "trace", "trace"],
        ["report", "trace", "-o", "page.html"],
    ):
        shown = command(*words)
        assert shown.status < 2 and SECRET not in shown.stdout + shown.stderr, shown
    for kind in "tensorboard", "tfdbg2", "parquet":
        Path(kind).mkdir(0o777)
        assert command("export", "trace", "--to", kind, "-o", kind).status == 0
        assert open_to_others(kind) == [] and mode_of(kind) == 0o777
    assert holding_the_secret() == []
    assert mode_of("page.html") == mode_of("report.json") == 0o666


def test_a_folder_that_whynan_makes_is_private_but_not_those_above_it():
    run("--", "true")
    run("--out", "results/trace/", "--", "true")
    spare = run("--", "true", cwd="/proc", env={"TMPDIR": str(Path.cwd())}).report["trace"]
    with whynan.watch(out="block"):
        assert open_to_others("block") == []
    for folder in "whynan-runs/0001", "results/trace", spare, "block":
        assert mode_of(folder) == 0o700 and open_to_others(folder) == []
    assert mode_of("results") == mode_of("whynan-runs") == 0o777


@pytest.mark.parametrize(("folder", "files"), [(0o755, 0o600), (0o775, 0o640), (0o1777, 0o644)])
def test_a_joined_trace_is_readable_by_just_those_who_may_join(folder, files):
    Path("runs/job").mkdir(parents=True)
    os.chmod("runs/job", folder)
    run("--join", "--out", "runs/job", "--", "true")
    assert [mode_of(path) for path in Path("runs/job").glob("*.journal")] == [files]
    command("runs", "runs", "--clean", "--keep", "0")
    assert os.listdir("runs") == []


def test_a_reproducer_is_private_in_a_joined_trace():
    run("--join", "--out", "job", script(FAULT))
    assert mode_of("job") == 0o770 and mode_of("job/repro-1") == 0o700
    assert open_to_others("job/repro-1") == []
    assert {mode_of(path) for path in Path("job").glob("p*")} == {0o640}


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["/usr/bin/python", "train.py", "--token", SECRET], "python train.py (+2 words)"),
        (["tool", "--password", f"{SECRET}.py"], "tool (+2 words)"),
        (["uv", f"https://me:{SECRET}@example.com/a.py"], "uv (+1 word)"),
        ([f"KEY=a/{SECRET}", "train.py"], "train.py (+1 word)"),
    ],
)
def test_a_whole_command_that_a_release_stored_is_not_shown(words, shown):
    Path("whynan-runs/0001").mkdir(parents=True)
    record = field(3, *(field(1, word.encode()) for word in words), field(2, 0))
    Path("whynan-runs/0001/run.journal").write_bytes(frame(field(1, 1) + field(2, b"run") + record))
    assert listed_command() == shown
    command("report", "-o", "page.html")
    assert SECRET not in Path("page.html").read_text()


def test_dumps_are_private():
    with tfdbg.DebugServer("served", 0) as server:
        tfdbg.identity(1.0, debug_urls=[server.url, "file://dumped"])
    assert mode_of("served") == 0o700
    for folder in "served", "dumped":
        assert {mode_of(path) for path in Path(folder).rglob("*") if path.is_file()} == {0o600}


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_a_rewritten_model_is_as_private_as_its_source(mode):
    onnx.save(
        onnx.parser.parse_model("""
            <ir_version: 8, opset_import: ["" : 18]> main (float[1] x) => (float[1] y) { y = Log(x) }"""),
        "in.onnx",
    )
    os.chmod("in.onnx", mode)
    assert command("instrument", "in.onnx", "-o", "out.onnx").status == 0
    assert mode_of("out.onnx") == mode
