"""Labelled programs of each runtime, for `./dev sanitize`. A sanitizer's report ends the program."""

import os
import random
from pathlib import Path

import pytest
from harness import assert_as_labelled, labels, script, watch

SAMPLE = 3


def sample(framework, folder, mode="native"):
    cases = labels("zoo", framework) + labels(folder, framework)
    if not os.environ.get("WHYNAN_ALL_PROGRAMS"):
        # Compiling takes minutes here, and hardly any of that is in our code.
        cases = [case for case in cases if "torch.compile" not in case.values[0].read_text()]
        cases = random.Random(mode).sample(cases, SAMPLE)
    return [pytest.param(framework, mode, *case.values, id=f"{mode}-{case.id}") for case in cases]


def test_the_sanitized_code_is_what_runs():
    path = script("print(*{line.split()[-1] for line in open('/proc/self/maps')})")
    files = [Path(name) for name in watch(path)["stdout"].split()]
    (core,) = [file for file in files if file.match("whynan/_core.*.so")]
    (adapter,) = [file for file in files if file.match("torch-*.so")]
    for library in core, adapter:
        content = library.read_bytes()
        assert b"__asan_report_load" in content and b"__ubsan_handle" in content, library


@pytest.mark.parametrize(
    ("framework", "mode", "path", "label"),
    [
        *(
            case
            for mode in ("native", "sentinel", "deferred", "python")
            for case in sample("torch", "programs", mode)
        ),
        *(case for name in ("tensorflow", "jax", "onnxruntime") for case in sample(name, f"programs/{name}")),
    ],
)
def test_programs(framework, mode, path, label):
    report = watch(path, mode, framework=framework)
    # The other modes have exceptions to the labels, which their own tests know.
    if mode == "native":
        assert_as_labelled(report, path, label)
