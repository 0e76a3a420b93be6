"""Runs programs under whynan: by its command, or more quickly by `watch` in a forked process."""

import contextlib
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import textwrap
import traceback
from dataclasses import dataclass
from pathlib import Path

import whynan

TESTS = Path(__file__).parent
REFERENCE = TESTS / "reference"
WHYNAN = Path(sys.executable).with_name("whynan")
PRELUDE = "import math, numpy as np, torch; from torch import nn; torch.manual_seed(0)\n"
TIMEOUT = 500


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    report: dict | None


def script(body, name="program.py", prelude=PRELUDE):
    path = Path(name).absolute()
    path.write_text(prelude + textwrap.dedent(body))
    return path


def command(*words, env=None, **options):
    done = subprocess.run(
        [WHYNAN, *words],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIMEOUT,
        **options,
    )
    return Outcome(done.returncode, done.stdout, done.stderr, None)


def reporting(job, *words, **options):
    """Runs `whynan JOB --json FILE WORDS`."""
    report = Path("report.json").absolute()
    report.unlink(missing_ok=True)
    outcome = command(job, "--json", report, *words, **options)
    outcome.report = json.loads(report.read_text()) if report.exists() else None
    return outcome


def run(*words, **options):
    return reporting("run", *words, **options)


def _imitate_a_gpu():
    """Results come late and operands are gone by then; and optimizers work on lists of tensors."""
    import torch

    os.environ.setdefault("WHYNAN_DEFER", "300")
    module = sys.modules[torch.optim.Optimizer.__module__]
    module._get_foreach_kernels_supported_devices = lambda: ["cpu"]


def _run_forked(path, folder, mode, options):
    os.chdir(folder)
    sys.argv = [str(path)]
    if mode and "python" in mode:
        os.environ["CXX"] = "no-such-compiler"
    if mode and "deferred" in mode:
        _imitate_a_gpu()
    error = None
    watching = whynan.watch(**options) if mode else contextlib.nullcontext()
    with open("stdout.txt", "w") as stdout, contextlib.redirect_stdout(stdout):
        try:
            with watching as watched:
                runpy.run_path(str(path), run_name="__main__")
        except BaseException:
            error = traceback.format_exc()
    report = watched.to_dict() if mode else {}
    report.update(error=error, stdout=Path("stdout.txt").read_text())
    Path("report.json").write_text(json.dumps(report))


def watch(path, mode="native", may_fail=False, **options):
    """The JSON report, with the program's `stdout` and `error`. A `mode` of None runs it unwatched."""
    arguments = path, Path.cwd(), mode, options
    process = multiprocessing.get_context("forkserver").Process(target=_run_forked, args=arguments)
    process.start()
    process.join(TIMEOUT)
    process.kill()
    assert process.exitcode == 0
    report = json.loads(Path("report.json").read_text())
    assert may_fail or report["error"] is None, report["error"]
    return report


def line_in(finding, path):
    return next((frame["line"] for frame in finding["stack"] if Path(frame["file"]).name == path.name), None)


def assert_blamed(report, path, verdict="fault", **fields):
    """The root cause is on the line of `path` that ends in `# born`, and has the given fields."""
    assert report["verdict"] == verdict, report
    finding = report["findings"][0]
    lines = path.read_text().splitlines()
    assert lines[(line_in(finding, path) or 1) - 1].endswith("# born"), finding
    assert {name: finding[name] for name in fields} == fields
    return finding


def gaps(report):
    return {gap["what"]: gap["count"] for gap in report["unwatched"]}
