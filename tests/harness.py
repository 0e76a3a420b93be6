"""Runs programs under whynan: by its command, or more quickly by `watch` in a forked process."""

import functools
import importlib.util
import json
import os
import random
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
REFERENCE = TESTS / "reference"
WHYNAN = Path(sys.executable).with_name("whynan")
PRELUDE = "import math, numpy as np, torch; from torch import nn; torch.manual_seed(0)\n"
TIMEOUT = 500
# Goes before a command that has to refuse its input quickly, and in 1 GB.
CAPPED = ["prlimit", f"--as={10**9}", "--cpu=10"]
# A label may name the library call, and whynan the op inside it.
OPS_INSIDE = {"norm": ["sqrt", "linalg_vector_norm"], "std": ["var"]}
# A label may put its cause in other words than docs/causes.md.
CAUSES_MEANT = {
    "acos-out-of-range": "argument-out-of-range",
    "adam-eps-zero": "zero-over-zero",
    "epsilon-folded-away": "log-of-zero",
    "finite-masks-overflow": "fully-masked-row",
    "fp16-cast-overflow": "cast-overflow",
    "infinity-over-infinity": "mask-turned-nan",
    "logsumexp-of-masked-row": "mask-turned-nan",
    "mean-of-empty": "empty-reduction",
    "nan-in-checkpoint": "non-finite-in-checkpoint",
    "optimizer-state-overflow": "overflow",
    "poisoned-running-statistics": "overflow",
    "second-derivative-at-zero": "pow-gradient-at-zero",
    "std-of-one-element": "empty-reduction",
    "target-is-masked": "masked-value-in-loss",
    "where-gradient": "where-gradient-trap",
    "zero-times-infinity": "mask-turned-nan",
}
PRELOADED = {
    "torch": ["torch", "torch._dynamo", "transformers.modeling_utils", "pytest"],
    "distributed": ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"],
    "tensorflow": ["tensorflow", "keras"],
    "jax": ["jax", "optax", "flax.linen"],
    "onnxruntime": ["onnx", "onnxruntime"],
    "trainers": ["tiny_trainers", "torch._dynamo", "transformers.models.llama.modeling_llama"],
}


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


def command(*words, env=None, under=(), **options):
    done = subprocess.run(
        [*under, WHYNAN, *words],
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


@functools.cache
def has_real_gpu():
    if os.environ.get("WHYNAN_NEED_GPU"):
        return True
    listed = shutil.which("nvidia-smi") and subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
    return bool(listed) and listed.startswith(b"GPU")


def on_gpu():
    """Goes before a command that needs a GPU. It gets the simulated one if the machine has none."""
    return [] if has_real_gpu() else [TESTS.parent / "dev", "gpu-sim"]


@functools.cache
def _server(framework, has_gpu):
    command = [sys.executable, TESTS / "fork_server.py", *PRELOADED[framework]]
    if has_gpu and has_real_gpu():  # such a machine may have no way to install them all
        command[2:] = [name for name in command[2:] if importlib.util.find_spec(name.partition(".")[0])]
    if has_gpu:
        # A process that has asked CUDA for its devices cannot use them after a fork.
        command = [*on_gpu(), "env", "PYTORCH_NVML_BASED_CUDA_CHECK=1", *command]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def watch(path, mode="native", may_fail=False, framework="torch", **options):
    """The JSON report, with the program's `stdout` and `error`. A `mode` of None runs it unwatched.

    The mode "gpu" gives the program a GPU, and "moved to gpu" also puts a CPU program on it, by on_gpu.py.
    Either can be joined with others, as in "gpu sentinel" and "gpu unwatched".
    """
    server = _server(framework, "gpu" in (mode or ""))
    print(json.dumps([path, Path.cwd(), mode, options, TIMEOUT], default=str), file=server.stdin, flush=True)
    assert int(server.stdout.readline()) == 0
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


def labels(folder, framework="torch"):
    """The labelled programs of a folder, as parameters `path` and `label`."""
    cases = json.loads((TESTS / folder / "manifest.json").read_text())
    return [
        pytest.param(TESTS / folder / case["script"], case, id=case["script"])
        for case in cases
        if case.get("framework", framework) == framework
    ]


def all_labels():
    """Those of every runtime, as parameters `framework`, `path` and `label`."""
    folders = {name: f"programs/{name}" for name in ("tensorflow", "jax", "onnxruntime")} | {
        "torch": "programs"
    }
    return [
        pytest.param(framework, *case.values, id=case.id)
        for framework, folder in folders.items()
        for case in labels("zoo", framework) + labels(folder, framework)
    ]


def sample_of(cases, count):
    """All of them under `./dev test-all` and `./dev invariance`, and otherwise the same few each time."""
    return cases if os.environ.get("WHYNAN_ALL_PROGRAMS") else random.Random(0).sample(cases, count)


def labels_for_a_device():
    """PyTorch's, but for those that compile: each of those takes most of a minute."""
    cases = labels("zoo") + labels("programs")
    return [case for case in cases if "torch.compile" not in case.values[0].read_text()]


def depends_on_clamp(path):
    """Whether this program's fault is gone: in newer torch, clamp passes no gradient at its bounds."""
    if path.name != "torch_surface_normals.py":
        return False
    import torch

    one = torch.ones((), requires_grad=True)
    one.clamp(-1, 1).backward()
    return one.grad == 0


def depends_on_attention(path):
    """Whether this healthy program has a fault: in older torch, attention gives NaN for a masked row."""
    if path.name != "torch_set_encoder.py":
        return False
    import torch

    one = torch.ones(1, 1, 1, 1)
    return torch.nn.functional.scaled_dot_product_attention(one, one, one, one * -torch.inf).isnan()


def has_unhooked_compiler(report):
    """Whether the program compiled with a torch that is too old for that to be watched."""
    if not any(what.startswith("torch.compile, which whynan cannot hook") for what in gaps(report)):
        return False
    import torch

    return torch.__version__ < "2.10"


def assert_as_labelled(report, path, label):
    if has_unhooked_compiler(report):
        assert report["verdict"] in ["unchecked", *["fault"] * (not label["healthy"])], report
        return
    if depends_on_attention(path):
        assert (report["verdict"], report["findings"][0]["cause"]) == ("fault", "fully-masked-row"), report
        return
    if label["healthy"] or depends_on_clamp(path):
        assert report["verdict"] in ["healthy", *["warning"] * label.get("warning_allowed", False)], report
        return
    assert report["verdict"] in ["fault", *["warning"] * label.get("warning_enough", False)], report
    found = report["findings"][0]
    assert line_in(found, path) in [label["line"], *label.get("also_lines", [])], found
    assert found["op"] in [label["op"], *label.get("also_ops", []), *OPS_INSIDE.get(label["op"], [])], found
    assert found["phase"] in [label["phase"], *label.get("also_phases", [])], found
    assert label["step"] in (None, found["step"]), found
    assert found["cause"] and found["explanation"] and found["fix"]
    cause = label.get("cause") or found["cause"]
    if (label["op"], found["op"], cause) == ("norm", "sqrt", "norm-gradient-at-zero"):
        cause = "sqrt-gradient-at-zero"  # the same, said of the op inside
    # Whatever went wrong in NumPy has one cause, since only its warning is seen.
    is_in_numpy = label["phase"] == "input" and label["op"] not in ("input", "load")
    assert found["cause"] == ("born-in-numpy" if is_in_numpy else CAUSES_MEANT.get(cause, cause)), found
