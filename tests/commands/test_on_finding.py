"""`whynan.watch(on_finding=…)`, the live lines of findings on training, and the fields of `Finding`."""

import json

import pytest
from harness import PRELUDE, script, watch

import whynan

LOOP = (
    PRELUDE
    + """import json, sys, threading, whynan
told, step = [], None
def note(finding):
    told.append([finding.cause, step])
def train(steps, bad_step=None, rate=0.1, left_out=0):
    global step
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(list(model.parameters())[left_out:], rate)
    for step in range(steps):
        x = torch.randn(16, 4)
        model.zero_grad()
        error = (model(x) - x[:, :1]).square().mean()
        (torch.log(error - 1e3) if step == bad_step else error).backward()
        optimizer.step()
    step = "end"
"""
)


def printed(body, mode="native", **options):
    return json.loads(watch(script(body, prelude=LOOP), mode, **options)["stdout"])


@pytest.mark.parametrize("way", ["native", "python", "deferred", "sentinel"])
def test_a_fault_is_told_once_while_the_program_runs(way):
    told, final = printed(
        """
        with whynan.watch(on_finding=note) as run:
            train(30, bad_step=3)
        print(json.dumps([told, [finding.cause for finding in run.findings]]))
        """,
        way,
    )
    assert [cause for cause, _ in told] == final == ["log-of-negative"]
    assert told[0][1] in range(3, 30 if way == "deferred" else 6)  # there, results come late


def test_each_block_is_told_of_its_own_findings_alone():
    blocks = printed("""
        blocks = []
        for bad_step in (2, None, 2):
            with whynan.watch(on_finding=note):
                train(6, bad_step)
            blocks.append([cause for cause, _ in told])
            told.clear()
        train(6, 2)
        print(json.dumps([*blocks, told]))
        """)
    assert blocks == [["log-of-negative"], [], ["log-of-negative"], []]


def test_a_step_that_the_program_skips_is_not_told_as_a_fault():
    told, final = printed("""
        weight = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([weight], 0.1)
        with whynan.watch(on_finding=lambda finding: told.append(finding.severity)) as run:
            for step in range(8):
                optimizer.zero_grad()
                (weight - (9 if step == 3 else -1)).sqrt().sum().backward()
                if weight.grad.isfinite().all():
                    optimizer.step()
        print(json.dumps([told, [finding.severity for finding in run.findings]]))
        """)
    assert told == final and "fault" not in told


def test_a_finding_on_training_is_told_and_gets_a_line():
    told, lines = printed("""
        import os
        with open("stderr.txt", "w") as file:
            os.dup2(file.fileno(), 2)
        with whynan.watch(on_finding=note):
            train(70, left_out=1)
        print(json.dumps([told, open("stderr.txt").read().splitlines()]))
        """)
    [(cause, step)] = told
    assert cause == "never-updated" and step < 40
    [line] = lines
    assert line.startswith("whynan: warning at step") and "0.weight is never updated" in line


def test_what_the_function_raises_reaches_the_program():
    step, callers, gaps = printed("""
        import traceback
        def stop(finding):
            torch.ones(2).sum().item()
            raise ValueError([frame.filename for frame in traceback.extract_stack()])
        try:
            with whynan.watch(on_finding=stop) as run:
                train(12, bad_step=3)
        except ValueError as error:
            print(json.dumps([step, error.args[0], run.to_dict()["unwatched"]]))
        """)
    assert step in (3, 4, 5) and gaps == []
    assert not [file for file in callers if file.startswith(whynan.__path__[0])]


def test_what_is_left_is_told_at_the_end():
    told = printed("""
        weight = torch.ones(2, requires_grad=True)
        with whynan.watch(on_finding=note):
            (weight - 2).log().sum().backward()
            step = "end"
        print(json.dumps(told))
        """)
    assert told == [["log-of-negative", "end"]]


@pytest.mark.parametrize(
    ("framework", "imports", "read"),
    [
        ("jax", "import jax.numpy as jnp", "float(jnp.log(-jnp.ones(())))"),
        ("tensorflow", "import tensorflow as tf", "tf.math.log(-tf.ones(())).numpy()"),
    ],
)
def test_other_runtimes_tell_at_once(framework, imports, read):
    body = f"with whynan.watch(on_finding=lambda finding: print(finding.cause)):\n    {read}\n    print('on')"
    report = watch(script(body, prelude=f"{imports}\nimport whynan\n"), framework=framework)
    assert report["stdout"].split() == ["log-of-negative", "on"]


def test_it_takes_only_a_function():
    with pytest.raises(ValueError, match="on_finding: give a function"), whynan.watch(on_finding="print"):
        pass


def test_a_finding_has_every_key_of_the_json():
    finding, as_json = printed("""
        import dataclasses
        with whynan.watch() as run:
            train(3, bad_step=1)
        assert len({*run.findings, *run.findings}) == 1
        print(json.dumps([dataclasses.asdict(run.findings[0]), run.to_dict()["findings"][0]]))
        """)
    assert {key: finding.get(key, "missing") for key in as_json} == as_json
    # Only a job that was not watched has checkpoints.
    assert set(finding) - set(as_json) <= {"last_good", "first_bad"}
