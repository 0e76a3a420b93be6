"""`./dev conformance` fails for each kind of difference. Its suites are run by that job, and not here."""

import sys

from harness import TESTS, script

sys.path.append(str(TESTS / "conformance"))
from run import Suite, check

SUITE = """
import os, sys, warnings
import numpy as np
from onnx import parser
from onnxruntime import InferenceSession

WATCHED = "whynan" in sys.modules
TEXT = '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Exp(x) }'
session = InferenceSession(parser.parse_model(TEXT).SerializeToString())

def infer():
    return session.run(None, {"x": np.ones(2, np.float32)})

def fail_in_a_hook():
    if WATCHED:
        sys.modules["whynan._patches"].never_throw(lambda: 1 / 0)()

def unhook():
    session.run = lambda *arguments: session._sess.run(["y"], arguments[1], None)

CASES = {
    "a crash": lambda: os._exit(9) if WATCHED else None,
    "error": lambda: [None][WATCHED],
    "hook": fail_in_a_hook,
    "last bit": lambda: np.nextafter(1.0, 1 + WATCHED),
    "same": infer,
    "type": lambda: (tuple if WATCHED else list)(infer()),
    "warning": lambda: warnings.warn("watched") if WATCHED else None,
    "without a watch": unhook,
}
groups = CASES.keys
cases = lambda group: [("case", CASES[group])]
tensor = lambda value: None

def touch():
    infer()
"""


def test_each_kind_of_difference_is_found():
    folder = script(SUITE, "planted.py", prelude="").parent
    *_, found = check(Suite("planted", 0, 0, environment={"PYTHONPATH": str(folder)}))
    groups = {line.partition(":")[0].partition("/")[0] for line in found}
    assert groups == {"a crash", "error", "hook", "last bit", "type", "warning", "without a watch"}


def test_a_suite_that_cannot_start_is_a_failure():
    *_, found = check(Suite("no_such_suite", 0, 0))
    assert any("No module named 'no_such_suite'" in line for line in found)
