"""`pytest --whynan`."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import tomllib
from harness import TESTS, TIMEOUT, command, script, watch

SUITE = """
import unittest, pytest, torch

def harm():
    return torch.tensor([-1.0]).sqrt().tolist()

def test_healthy():
    torch.tensor([0.0, -torch.inf]).softmax(0).tolist()

def test_fault():
    harm()

def test_healthy_after_a_fault():
    torch.ones(2).exp()

def test_no_framework():
    pass

@pytest.mark.no_whynan
def test_opted_out():
    harm()

def test_own_failure():
    assert harm() == [1]

def test_skipped():
    pytest.skip()

@pytest.mark.xfail(strict=True)
def test_known_fault():
    harm()

class TestCase(unittest.TestCase):
    def test_unittest(self):
        harm()
"""
# Only this plugin, and as an installed package registers it.
OPTIONS = ["--strict-markers", "-W", "error", "--basetemp=base", "--junitxml=results.xml", "-p", "whynan"]


def register():
    entry = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]["entry-points"][
        "pytest11"
    ]
    folder = Path("registered-0.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text("Name: registered\nVersion: 0\n")
    (folder / "entry_points.txt").write_text(f"[pytest11]\nwhynan = {entry['whynan']}\n")


def run_pytest(*words):
    register()
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": os.getcwd()}
    words = [sys.executable, "-m", "pytest", *OPTIONS, *words]
    return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=TIMEOUT)


def run_with_torch():
    """In a process that has imported it already."""
    register()
    body = f"""
        import os, sys, pytest
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        sys.path.insert(0, os.getcwd())
        pytest.main([*{OPTIONS}, "--whynan", "test_suite.py"])"""
    return watch(script(body), None)["stdout"]


def failures():
    cases = ElementTree.parse("results.xml").iter("testcase")
    return {case.get("name"): end.text for case in cases for end in case if end.tag in ("failure", "error")}


def test_a_fault_fails_its_test_and_keeps_its_trace():
    script(SUITE, "test_suite.py", "")
    output = run_with_torch()
    failed = failures()
    assert set(failed) == {"test_fault", "test_own_failure", "test_unittest"}, output
    assert "4 passed, 1 skipped, 1 xfailed" in output
    assert "FAULT" in failed["test_fault"] and "test_suite.py:5" in failed["test_fault"]
    assert "assert [nan] == [1]" in failed["test_own_failure"] and "Captured whynan call" in output
    kept = {folder.name.split("-")[1]: folder for folder in Path("base").iterdir()}
    assert set(kept) == {*failed, "test_known_fault"}
    assert command("explain", kept["test_fault"]).status == 1
    assert not Path("whynan-runs").exists()


FIXTURES = """
import pytest, torch, whynan

def harm():
    return torch.tensor([-1.0]).sqrt().tolist()

@pytest.fixture
def before():
    harm()

@pytest.fixture
def after():
    yield
    harm()

@pytest.fixture(scope="module")
def shared():
    harm()

@pytest.fixture(scope="session")
def last():
    yield
    harm()

@pytest.fixture
def own_block():
    with whynan.watch() as run:
        yield torch.tensor([0.0, -torch.inf])
    assert run.verdict == "healthy"

def test_before(before): pass
def test_after(after): pass
def test_skipped(before): pytest.skip()
def test_healthy(own_block, last): own_block.softmax(0).tolist()

@pytest.mark.no_whynan
def test_shared(shared): pass

@pytest.mark.no_whynan
def test_opted_out(before, after): pass

@pytest.mark.no_whynan
def test_last(): pass
"""


def test_fixtures_of_any_scope_are_watched():
    script(FIXTURES, "test_suite.py", "")
    output = run_with_torch()
    failed = failures()
    assert set(failed) == {"test_before", "test_after", "test_skipped", "test_shared", "test_last"}, output
    assert all("FAULT" in text and "test_suite.py:5" in text for text in failed.values()), output


def test_the_projects_settings_apply():
    Path("pyproject.toml").write_text("[tool.whynan]\nstop-on-fault = true\nmodules = 'absent'")
    script(SUITE.replace("    harm()\n", "    harm(), open('went-on', 'w')\n", 1), "test_suite.py", "")
    run_with_torch()
    assert "FAULT" in failures()["test_fault"] and not Path("went-on").exists()
    assert "PytestWarning: whynan: UNCHECKED" in failures()["test_healthy"]


def test_bad_settings_are_a_usage_error():
    Path("pyproject.toml").write_text("[tool.whynan]\nlevel = 3")
    done = run_pytest("--whynan")
    assert done.returncode == 4
    assert "pyproject.toml:2: tool.whynan.level: it must be a string" in done.stderr


def test_without_the_flag_nothing_is_imported():
    body = "@pytest.mark.no_whynan\ndef test_light():\n    assert not {'whynan', 'numpy'} & set(sys.modules)"
    script(body, "test_suite.py", "import sys, pytest\n")
    done = run_pytest()
    assert done.returncode == 0, done.stdout


def test_workers_of_xdist_are_watched():
    body = """
        @pytest.mark.parametrize("number", [4, -4])
        def test_root(number):
            model = onnx.parser.parse_model(
                '<ir_version: 8, opset_import: ["": 17]> root (float[1] x) => (float[1] y) { y = Sqrt(x) }')
            session = onnxruntime.InferenceSession(model.SerializeToString())
            session.run(None, {"x": numpy.float32([number])})"""
    script(body, "test_suite.py", "import numpy, onnx.parser, onnxruntime, pytest\n")
    done = run_pytest("--whynan", "-p", "xdist", "-n", "2")
    assert list(failures()) == ["test_root[-4]"], done.stdout
    assert "FAULT" in failures()["test_root[-4]"]
    assert len(list(Path("base").glob("*/whynan-*"))) == 1
