"""A run is healthy only if each of its processes was watched to its end, and its journals are whole."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import TIMEOUT, command, gaps, reporting, run, script, watch

# ONNX Runtime is the framework that loads most quickly.
PRELUDE = """import multiprocessing, os, signal, subprocess, sys, time
def root(number):
    import numpy, onnxruntime
    return onnxruntime.InferenceSession("root.onnx").run(None, {"x": numpy.float32([number])})[0][0]
def python(code, *flags, **options):
    return subprocess.Popen([sys.executable, *flags, "-c", open("prelude.py").read() + code], **options)
"""
WORKER = "root(4); print(flush=True); time.sleep(500)"


@pytest.fixture(autouse=True)
def _model(_in_scratch_folder):
    import onnx

    text = '<ir_version: 8, opset_import: ["": 17]> root (float[1] x) => (float[1] y) { y = Sqrt(x) }'
    onnx.save(onnx.parser.parse_model(text), "root.onnx")
    Path("prelude.py").write_text(PRELUDE)


def ran(body):
    return run("--out", "trace", script(body, prelude=PRELUDE))


def assert_unchecked(outcome, text):
    assert outcome.report["verdict"] == "unchecked" and outcome.status != 0, outcome
    assert any(text in gap for gap in gaps(outcome.report)), outcome


@pytest.mark.parametrize(
    "words",
    [
        ["env", "PYTHONPATH=.", sys.executable],
        ["env", "-i", sys.executable, "-I"],
        ["sh", "-c", '(env -i "$0" -E "$1" &) | cat', sys.executable],
    ],
    ids=["own_path", "no_environment", "orphan"],
)
def test_a_python_without_our_path_is_watched(words):
    outcome = run("--level", "full", "--", *words, script("root(-1)", prelude=PRELUDE))
    assert (outcome.report["verdict"], outcome.report["findings"][0]["op"]) == ("fault", "sqrt"), outcome


def test_a_cleared_environment_stays_so_and_a_python_outside_a_run_is_left_alone():
    code = "import os, sys; print(sorted(os.environ), 'whynan' in sys.modules)"
    words = ["env", "-i", sys.executable, "-c", code]
    assert run("--", *words).stdout == subprocess.check_output(words, text=True)
    code = "import sys, numpy; print([name for name in sys.modules if name.startswith('whynan')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_python_that_cannot_be_reached_is_unchecked():
    outcome = ran("root(4); python(f'sys.path = {sys.path}; root(-1); time.sleep(1)', '-S', '-E').wait()")
    assert_unchecked(outcome, "loaded a framework without whynan")


@pytest.mark.parametrize(("first", "verdict"), [("root(4)", "unchecked"), ("", "healthy")])
def test_a_process_that_outlives_the_program(first, verdict):
    os.mkfifo("go")
    child = f"{first}\nopen('go').read(); root(-1)"
    try:
        outcome = ran(f"root(4); python({child!r}, stdout=-3, stderr=-3)")
        for report in outcome.report, reporting("explain", "trace").report:
            assert (report["verdict"], report["running"]) == (verdict, True), report
    finally:
        Path("go").write_text("")
    for _ in range(TIMEOUT * 50):
        if not (report := reporting("explain", "trace").report)["running"]:
            break
    assert (report["verdict"], report["unwatched"]) == ("fault", [])


def test_a_process_that_was_only_just_started_is_waited_for():
    assert ran("root(4); python('root(-1)')").report["verdict"] == "fault"


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_a_child_that_is_killed_or_asked_to_stop(ending):
    outcome = ran(
        f"root(4); child = python({WORKER!r}, stdout=-1); child.stdout.readline(); child.{ending}()"
    )
    if ending == "kill":
        assert_unchecked(outcome, "which was killed")
    else:
        assert (outcome.status, outcome.report["unwatched"], outcome.report["cut_short"]) == (0, [], None)
    assert reporting("explain", "trace").report == outcome.report


@pytest.mark.parametrize(("method", "first"), [("spawn", "root(4)"), ("fork", "import numpy"), ("fork", "")])
def test_a_pool_may_end_its_workers(method, first):
    outcome = ran(f"""
        if __name__ == "__main__":
            {first}
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                pool.map(root, [1, 4])
                pool.apply_async(time.sleep, [500])
                time.sleep(0.2)""")
    report = outcome.report
    assert (report["verdict"], report["unwatched"], report["running"]) == ("healthy", [], False), report


@pytest.mark.parametrize(("number", "verdict"), [(signal.SIGTERM, "healthy"), (signal.SIGKILL, "unchecked")])
def test_a_program_that_is_ended_from_outside(number, verdict):
    outcome = ran(f"root(4); os.system(f'kill -{number:d} {{os.getpid()}}'); time.sleep(500)")
    assert (outcome.status, outcome.report["verdict"]) == (-number, verdict)
    assert reporting("explain", "trace").report == outcome.report


def test_a_program_that_ends_in_good_order_when_its_job_is_stopped():
    body = f"""
        root(4)
        signal.signal(signal.SIGTERM, lambda *_: None)
        child = python({WORKER!r}, stdout=-1)
        child.stdout.readline()
        os.system("kill -TERM 0")
        child.wait()
        time.sleep(0.5)"""
    outcome = run(script(body, prelude=PRELUDE), start_new_session=True)
    assert (outcome.status, outcome.report["unwatched"]) == (0, []), outcome


@pytest.mark.parametrize(("ending", "verdict"), [("kill", "unchecked"), ("terminate", "healthy")])
def test_a_fork_inside_a_watch_block(ending, verdict):
    body = f"""
        import multiprocessing, time
        ready = multiprocessing.Event()
        def work():
            torch.ones(2) + 1
            ready.set()
            time.sleep(500)
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start(), ready.wait(), child.{ending}(), child.join()
        torch.ones(2) + 1"""
    assert watch(script(body))["verdict"] == verdict


def frame_starts(data):
    start = 0
    while start < len(data):
        yield start
        start += 16 + int.from_bytes(data[start : start + 8], "little")


@pytest.mark.parametrize("ending", ["", "root(-1); os.kill(os.getpid(), signal.SIGTERM)"])
def test_a_damaged_journal_is_never_healthy(ending):
    outcome = ran(f"python('root(4)').wait(); root(4); {ending}")
    assert outcome.report["verdict"] == ("fault" if ending else "healthy")
    for journal in Path("trace").glob("*.journal"):
        data = journal.read_bytes()
        for size in [*frame_starts(data), len(data) - 1]:
            journal.write_bytes(data[:size])
            assert command("explain", "trace").status != 0, (journal, size)
        journal.write_bytes(data)
        shutil.copytree("trace", "runs/0001", ignore=shutil.ignore_patterns(f"{journal.stem}.*"))
        assert "the file is missing" in command("explain", "runs").stdout
        assert "healthy" not in command("runs", "runs").stdout
        command("runs", "runs", "--clean", "--keep", "0")
        assert not list(Path("runs").glob("*/*.txt"))
        shutil.rmtree("runs")


CHILDREN = {
    "system": "os.system(f'{sys.executable} child.py')",
    "popen": "os.popen(f'PYTHONPATH=. {sys.executable} child.py').read()",
    "posix_spawn": "os.waitpid(os.posix_spawn(sys.executable, words, {}), 0)",
    "exec": "os.spawnv(os.P_WAIT, sys.executable, words)",
    "own environment": "subprocess.run(iter(words), env={b'PYTHONPATH': b'.'})",
}


@pytest.mark.parametrize("start", CHILDREN)
def test_a_watch_block_covers_a_python_however_it_is_started(start):
    script("root(-1)", "child.py", PRELUDE)
    path = script(f"root(4); words = [sys.executable, 'child.py']\n{CHILDREN[start]}", prelude=PRELUDE)
    assert [finding["op"] for finding in watch(path, framework="onnxruntime")["findings"]] == ["sqrt"]


def test_a_child_of_a_watch_block_that_cannot_load_whynan_is_unchecked():
    path = script("root(4); python('root(4)', env={'WHYNAN_ISA': 'none'}).wait()", prelude=PRELUDE)
    report = watch(path, framework="onnxruntime")
    assert report["verdict"] == "unchecked" and "could not load whynan" in next(iter(gaps(report)))


SLOW = "root(-1); time.sleep(0.5)"
UNREACHED = {
    "no environment": "os.system(f'env -i {sys.executable} child.py')",
    "a library's command": "library('subprocess.run(words)')",
    "a library's worker": "import multiprocessing.util\n"
    "library('os.waitpid(multiprocessing.util.spawnv_passfds(os.fsencode(words[0]), words, []), 0)')",
}
LIBRARY = """
import sysconfig
words = [sys.executable, "child.py"]
def library(code):
    exec(compile(code, sysconfig.get_path("purelib") + "/pool.py", "exec"), {**globals(), "__name__": "pool"})
root(4)
"""


@pytest.mark.parametrize("start", UNREACHED)
def test_a_python_that_does_not_join_a_watch_block_is_unchecked(start):
    script(SLOW, "child.py", PRELUDE)
    report = watch(script(UNREACHED[start], prelude=PRELUDE + LIBRARY), framework="onnxruntime")
    assert report["verdict"] == "unchecked", report
    assert ["under `whynan run`" in gap for gap in gaps(report)] == [True]


def test_a_watch_block_is_healthy_if_its_other_processes_load_no_framework():
    script("import numpy; time.sleep(0.3)", "child.py", PRELUDE)
    body = "\n".join([*UNREACHED.values(), "python('root(4); time.sleep(0.3)').wait()"])
    report = watch(script(body, prelude=PRELUDE + LIBRARY), framework="onnxruntime")
    assert (report["verdict"], report["unwatched"]) == ("healthy", []), report


@pytest.fixture
def mocks():
    """Code that makes the commands mean programs which only wait."""
    Path("mocks").mkdir()
    for name in "ssh", "sbatch", "docker", "git":
        script('#!/bin/sh\n/bin/sleep "${PAUSE:-0}"\n', f"mocks/{name}", "").chmod(0o700)
    Path("job").write_text("#!/bin/sh\ntorchrun -m train\n")
    return "root(4); os.environ['PATH'] = os.path.abspath('mocks')\n"


@pytest.mark.parametrize(
    ("start", "verdict"),
    [
        ("subprocess.run(['ssh', 'node', 'cd lab && python3 -m train'])", "unchecked"),
        ("os.system('cd . && A=1 sbatch job')", "unchecked"),
        ("subprocess.run(args='docker run image ./train.py', shell=True)", "unchecked"),
        ("subprocess.run(['docker', 'run', 'image'])", "unchecked"),
        ("os.system('ssh node ./train.sh')", "unchecked"),
        ("os.system('docker ps; ssh node whynan run train.py')", "healthy"),
        ("os.system('ssh node nvidia-smi; git add ssh train.py; docker pull python')", "healthy"),
    ],
)
def test_a_program_that_is_sent_elsewhere_is_unchecked(start, verdict, mocks):
    assert watch(script(mocks + start, prelude=PRELUDE), framework="onnxruntime")["verdict"] == verdict


def test_a_run_sees_a_launcher_that_a_script_of_the_shell_starts(mocks):
    Path("both.sh").write_text("PAUSE=1 ssh node python train.py\n")
    outcome = ran(mocks + "subprocess.run(['/bin/sh', 'both.sh']); os.system('sbatch job')")
    assert_unchecked(outcome, "what ssh runs")
    assert_unchecked(outcome, "what sbatch runs")
