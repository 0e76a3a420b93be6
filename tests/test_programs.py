"""The model-labelled programs in zoo/ and programs/ get their labels."""

import json

import pytest
from harness import TESTS, line_in, run, watch

# A label may name the library call, and whynan the op inside it.
OPS_INSIDE = {"norm": ["sqrt", "linalg_vector_norm"], "std": ["var"]}


def labels(folder):
    cases = json.loads((TESTS / folder / "manifest.json").read_text())
    return [pytest.param(TESTS / folder / case["script"], case, id=case["script"]) for case in cases]


def assert_as_labelled(report, path, label):
    if label["healthy"] or depends_on_clamp(path):
        assert report["verdict"] in ["healthy", *["warning"] * label.get("warning_allowed", False)], report
        return
    assert report["verdict"] in ["fault", *["warning"] * label.get("warning_enough", False)], report
    found = report["findings"][0]
    assert line_in(found, path) in [label["line"], *label.get("also_lines", [])], found
    assert found["op"] in [label["op"], *label.get("also_ops", []), *OPS_INSIDE.get(label["op"], [])]
    assert found["phase"] in [label["phase"], *label.get("also_phases", [])]
    assert label["step"] in (None, found["step"])
    assert found["cause"] and found["explanation"] and found["fix"]


def depends_on_clamp(path):
    """Whether this program's fault is gone: in newer torch, clamp passes no gradient at its bounds."""
    if path.name != "torch_surface_normals.py":
        return False
    import torch

    one = torch.ones((), requires_grad=True)
    one.clamp(-1, 1).backward()
    return one.grad == 0


@pytest.mark.parametrize(("path", "label"), labels("zoo"))
def test_zoo_by_command(path, label):
    outcome = run(path)
    assert_as_labelled(outcome.report, path, label)
    assert outcome.status == (outcome.report["verdict"] == "fault")


@pytest.mark.parametrize(("path", "label"), labels("programs"))
def test_programs(path, label):
    assert_as_labelled(watch(path), path, label)


@pytest.mark.parametrize(("path", "label"), labels("zoo") + labels("programs"))
def test_python_mode_gives_the_same_verdicts(path, label):
    assert_as_labelled(watch(path, "python"), path, label)


@pytest.mark.parametrize(("path", "label"), labels("zoo") + labels("programs"))
def test_late_results_give_the_same_verdicts(path, label):
    assert_as_labelled(watch(path, "deferred"), path, label)
