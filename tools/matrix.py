"""Runs the labelled programs on each supported version of each runtime."""

from __future__ import annotations

import argparse
import functools
import os
import random
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Row:
    runtime: str
    version: str
    python: str
    packages: str  # what the programs import besides the runtime
    conda: str = ""  # what comes from conda-forge, by these specs: there torch needs no CUDA libraries
    without: str = ""  # part of the ids of tests that cannot run there, even unwatched

    @property
    def name(self) -> str:
        return f"{self.runtime}-{self.version}"


# The table under "Supported versions" in docs/usage.md says the same.
ROWS = [
    Row("tensorflow", "2.19", "3.10", "keras==3.12.*"),
    Row("tensorflow", "2.22", "3.13", "keras==3.16.* numpy<2.6"),  # it fails to import with NumPy 2.6
    Row("jax", "0.9", "3.13", "flax optax"),
    Row("jax", "0.10", "3.13", "flax optax"),
    Row("jax", "0.11", "3.13", "flax optax"),
    Row("jax", "0.12", "3.13", "flax optax scipy", without="jax_nnx_"),  # Flax 0.12.12's NNX fails to import
    Row("onnxruntime", "1.23", "3.10", "onnx", "pytorch=*=cpu_generic*"),  # one program exports its model
    Row("onnxruntime", "1.32", "3.13", "onnx", "pytorch=*=cpu_generic*"),
    Row(
        "torch", "2.4", "3.10", "safetensors timm transformers==4.*", "pytorch=2.4.*=cpu_generic* torchvision"
    ),
    Row("torch", "2.16", "3.13", "safetensors timm torchvision transformers"),
]
# A sample always has the first.
TESTS = {
    "torch": [
        "verdicts/test_programs.py::test_the_native_adapter_is_what_runs",
        "verdicts/test_programs.py::test_code_that_was_compiled_before_the_watch_is_never_healthy",
        "verdicts/test_programs.py::test_programs",
        "verdicts/test_programs.py::test_zoo_by_command",
    ],
    "tensorflow": [
        "runtimes/test_tensorflow.py::test_programs",
        "runtimes/test_tensorflow.py::test_by_command",
    ],
    "jax": ["runtimes/test_jax.py::test_programs", "runtimes/test_jax_reductions.py"],
    "onnxruntime": [
        "runtimes/test_onnxruntime.py::test_labelled_program",
        "runtimes/test_onnxruntime_probes.py",
    ],
}
CASES = "verdicts/test_cases.py::test_case"  # for every runtime, with its name in each id
SAMPLE = 20
ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENTS = ROOT / "build" / "matrix"
UV = [sys.executable, "-m", "uv", "--quiet"]
CORES = len(os.sched_getaffinity(0))


def call(*command: str | Path) -> str:
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        print(done.stdout, file=sys.stderr)
    done.check_returncode()
    return done.stdout


def environment(name: str, python: str, packages: list[str], conda: list[str] | None) -> Path:
    """Makes it, unless it is there with these contents. With no `conda` specs it is a venv."""
    folder = ENVIRONMENTS / name
    stamp, contents = folder / "contents", repr((python, packages, conda))
    if stamp.exists() and stamp.read_text() == contents:
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    if conda is None:
        call(*UV, "venv", "--python", interpreter(python), folder)
    else:
        channel = "--override-channels", "--channel", "conda-forge"
        call("micromamba", "create", "--yes", "--prefix", folder, *channel, f"python={python}", *conda)
    call(*UV, "pip", "install", "--python", folder / "bin/python", *packages)
    stamp.write_text(contents)
    return folder


def interpreter(python: str) -> Path:
    return environment(f"python-{python}", python, ["nanobind"], conda=[]) / "bin/python"


@functools.cache
def build_module(python: str) -> None:
    # As deep as build/dev, so that ccache has all but the bindings.
    build = ROOT / "build" / f"python-{python}"
    options = f"-DPython_EXECUTABLE={interpreter(python)}", "-DWHYNAN_TESTS=OFF", "-DWHYNAN_CUDA=OFF"
    call("cmake", "--preset", "dev", "-B", build, *options)
    call("cmake", "--build", build, "-j", str(CORES), "--target", "_core")
    # Its name holds the version of Python, so it can lie beside the others.
    call("cmake", "--install", build / "python", "--component", "python", "--prefix", build / "package")
    for module in (build / "package/whynan").glob("_core.*.so"):
        Path(shutil.copy(module, build)).replace(ROOT / "python/whynan" / module.name)


def prepare(row: Row) -> Path:
    build_module(row.python)
    packages = [f"{row.runtime}=={row.version}.*", *row.packages.split(), "numpy", "pytest", "pytest-xdist"]
    folder = environment(row.name, row.python, packages, row.conda.split() or None)
    call(ROOT / "tools/link_package.sh", folder)
    return folder / "bin/python"


def tests_of(row: Row, python: Path) -> list[str]:
    names = [f"tests/{name}" for name in (*TESTS[row.runtime], CASES)]
    listed = call(python, "-m", "pytest", "--collect-only", "-q", *names).splitlines()
    listed = [test for test in listed if not (row.without and row.without in test)]
    return [test for test in listed if "::" in test and (CASES not in test or f"-{row.runtime}-" in test)]


def run(row: Row, options: argparse.Namespace) -> tuple[bool, str]:
    print(f"{row.name}, on Python {row.python}", flush=True)
    try:
        python = prepare(row)
        tests = every = tests_of(row, python)
    except subprocess.CalledProcessError:
        return False, "could not be set up"
    if options.quick:
        tests = every[:1] + sorted(random.Random(options.seed).sample(every[1:], min(SAMPLE, len(every)) - 1))
    pytest = [python, "-m", "pytest", "-q", "-n", str(options.jobs if options.jobs > 1 else 0), *tests]
    has_passed = bool(tests) and subprocess.run(pytest, cwd=ROOT).returncode == 0
    return has_passed, f"{'passed' if has_passed else 'FAILED'}, with {len(tests)} of its {len(every)} tests"


def main() -> int:
    names = [*TESTS, *(row.name for row in ROWS)]
    parser = argparse.ArgumentParser(prog="./dev matrix", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"among {', '.join(names)}; by default all")
    parser.add_argument("--quick", action="store_true", help=f"run a sample of {SAMPLE} tests of each row")
    parser.add_argument("--seed", type=int, default=0, help="chooses that sample")
    parser.add_argument("--jobs", type=int, default=CORES, help="how many tests run at once")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(names):
        parser.error(f"no row {', '.join(sorted(unknown))}: choose among {', '.join(names)}")
    if shutil.which("micromamba") is None:
        parser.error("install micromamba, which fetches the other versions of Python")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile its runtime's sources
    chosen = [row for row in ROWS if not options.rows or {row.runtime, row.name} & set(options.rows)]
    results = {row: run(row, options) for row in chosen}
    for row, (_, outcome) in results.items():
        print(f"{row.name:<18} Python {row.python}  {outcome}")
    return 0 if all(has_passed for has_passed, _ in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
