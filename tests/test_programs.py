"""The model-labelled programs in zoo/ and programs/ get their labels."""

import harness
import pytest
from harness import labels, labels_for_a_device, run, watch


def assert_as_labelled(report, path, label):
    harness.assert_as_labelled(report, path, {"healthy": True} if depends_on_clamp(path) else label)


def depends_on_clamp(path):
    """Whether this program's fault is gone: in newer torch, clamp passes no gradient at its bounds."""
    if path.name != "torch_surface_normals.py":
        return False
    import torch

    one = torch.ones((), requires_grad=True)
    one.clamp(-1, 1).backward()
    return one.grad == 0


# Each start of torch takes seconds, so the rest are forked.
@pytest.mark.parametrize(("path", "label"), labels("zoo")[::6])
def test_zoo_by_command(path, label):
    outcome = run(path)
    assert_as_labelled(outcome.report, path, label)
    assert outcome.status == (outcome.report["verdict"] == "fault")


@pytest.mark.parametrize(("path", "label"), labels("zoo") + labels("programs"))
def test_programs(path, label):
    assert_as_labelled(watch(path), path, label)


@pytest.mark.parametrize(("path", "label"), labels("zoo") + labels("programs"))
def test_python_mode_gives_the_same_verdicts(path, label):
    assert_as_labelled(watch(path, "python"), path, label)


@pytest.mark.parametrize(("path", "label"), labels_for_a_device())
def test_late_results_give_the_same_verdicts(path, label):
    assert_as_labelled(watch(path, "deferred"), path, label)
