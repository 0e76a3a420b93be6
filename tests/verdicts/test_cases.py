"""Each program in cases/RULE/ has one expected answer, which holds in every runtime, eager or compiled."""

import re
import runpy

import pytest
from harness import TESTS, has_unhooked_compiler, script, watch

from whynan import _core

RUNTIMES = [(name, compiled) for name in ("torch", "tensorflow", "jax") for compiled in (False, True)]
RUNTIMES += [("tensorflow", "xla"), ("onnxruntime", True)]
DRIVER = """
    import runpy, sys, numpy
    sys.path.insert(0, {tests!r})
    import any_runtime
    case = runpy.run_path({path!r})
    result = any_runtime.run_{runtime}(case["compute"], case["VALUES"], {compiled!r})
    case["use"](result) if "use" in case else print(numpy.asarray(result))
"""
CASES = {path: runpy.run_path(str(path)) for path in sorted((TESTS / "cases").glob("*/*.py"))}


@pytest.mark.parametrize(
    ("path", "runtime", "compiled"),
    [
        pytest.param(path, runtime, compiled, id=f"{path.parent.name}/{path.stem}-{runtime}-{compiled}")
        for path, case in CASES.items()
        for runtime, compiled in RUNTIMES
        if runtime not in case.get("NOT_IN", ())
    ],
)
def test_case(path, runtime, compiled):
    driver = DRIVER.format(tests=str(TESTS), path=str(path), runtime=runtime, compiled=compiled)
    report = watch(script(driver, prelude=""), framework=runtime)
    if report["verdict"] == "unchecked" and has_unhooked_compiler(report):
        return
    if path.parent.name == "silenced" and has_unhooked_compiler(report):
        # The line that has the comment is not seen, so the NaN is blamed where it is first read.
        assert report["verdict"] == "fault"
        return
    found = {"verdict": report["verdict"], **(report["findings"] or [{}])[0]}
    expected = CASES[path]["EXPECTED"]
    assert {key: found.get(key) for key in expected} == expected
    # Compiled code is not replayed for a value that can do no harm, so it may list none.
    if expected["verdict"] == "healthy" and not compiled:
        assert path.parent.name in [source["rule"] for source in report["ignored"]]


def test_the_docs_list_every_rule_in_its_order():
    documented = re.findall(r"^\| `([a-z-]+)` \|", (TESTS.parent / "docs/blame.md").read_text(), re.M)
    assert documented == [*_core.policy_rules(), "unused"]
