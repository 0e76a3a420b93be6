"""`whynan explain` on the output of jobs that were not watched, and `whynan scan` on their checkpoints."""

import contextlib
import json
import math
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import CAPPED, WHYNAN, command, reporting
from torch.utils.tensorboard import SummaryWriter

GROWING = "model.layers.1.mlp.down_proj.weight"
SCREEN = 24


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    command_line = [sys.executable, Path(__file__).with_name("unwatched_jobs.py")]
    done = subprocess.run(command_line, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


def explained(*paths):
    outcome = reporting("explain", *paths)
    assert len(outcome.stdout.splitlines()) <= SCREEN and not outcome.stderr, outcome
    return outcome


def ends(outcome):
    finding = outcome.report["findings"][0]
    return tuple(path and Path(path).name for path in (finding["last_good"], finding["first_bad"]))


def test_the_real_trainers(jobs):
    """One test, so that one worker trains them all."""
    check_faulty_jobs(jobs)
    check_scan(jobs)
    check_optimizer_state(jobs)
    check_torn_checkpoints(jobs)
    for name in "trainer-healthy", "lightning-healthy":
        outcome = explained(jobs / name)
        assert (outcome.status, outcome.report["verdict"]) == (0, "healthy"), outcome
        assert "60 logged steps" in outcome.stdout and len(outcome.stdout.splitlines()) == 1


def check_faulty_jobs(jobs):
    for name, good, bad, advice in [
        ("trainer", "checkpoint-40", "checkpoint-45", "resume_from_checkpoint="),
        ("lightning", "epoch=19-step=40.ckpt", "epoch=22-step=45.ckpt", "ckpt_path="),
        ("accelerate", "checkpoint_7", "checkpoint_8", "accelerator.load_state("),
    ]:
        outcome = explained(jobs / name)
        finding, story = outcome.report["findings"][0], outcome.report["post_mortem"]
        assert outcome.status == 1 and ends(outcome) == (good, bad), outcome
        assert (finding["cause"], finding["chart_step"]) == ("non-finite-in-checkpoint", 45)
        assert (
            Path(finding["first_bad"]).exists()
            and advice in finding["fix"]
            and "whynan run" in finding["fix"]
        )
        assert [one["step"] for one in story["checkpoints"][:12]] == list(range(5, 65, 5))
        assert story["drift"][0]["name"].endswith(GROWING) and GROWING in outcome.stdout
        assert name == "accelerate" or any(40 < event["step"] <= 45 for event in story["logs"])


def check_scan(jobs):
    for paths in [jobs / "trainer"], sorted((jobs / "trainer").glob("checkpoint-*")):
        outcome = reporting("scan", *paths)
        assert outcome.status == 1 and ends(outcome) == ("checkpoint-40", "checkpoint-45")
        assert (
            len(outcome.stdout.splitlines()) <= SCREEN and "checkpoint-45 is the first bad" in outcome.stdout
        )
        assert len({row["file"] for row in outcome.report["tensors"]}) >= 24


def check_optimizer_state(jobs):
    """Trainer's optimizer has the matrices first, and safetensors forgets their order."""
    shutil.copytree(jobs / "trainer-healthy", "state")
    path = "state/checkpoint-60/optimizer.pt"
    for index, name in (0, "embed_tokens"), (3, "layers.0.self_attn.v_proj"), (13, "layers.1.mlp.up_proj"):
        state = torch.load(jobs / "trainer-healthy/checkpoint-60/optimizer.pt")
        state["state"][index]["exp_avg_sq"][0, 0] = math.inf
        torch.save(state, path)
        outcome = explained("state")
        assert f"exp_avg_sq of model.{name}.weight holds +inf" in outcome.stdout, outcome
        assert "no weight is bad yet" in outcome.stdout and ends(outcome) == (
            "checkpoint-55",
            "checkpoint-60",
        )


def check_torn_checkpoints(jobs):
    for number, tear in enumerate(
        [
            lambda last: os.truncate(last / "model.safetensors", 3000),
            lambda last: os.truncate(last / "optimizer.pt", 3000),
            lambda last: (last / "optimizer.pt").unlink(),
            lambda last: (last / "trainer_state.json").unlink(),
            lambda last: [file.unlink() for file in last.iterdir()],
        ]
    ):
        folder = shutil.copytree(jobs / "trainer-healthy", Path(f"torn{number}"))
        tear(folder / "checkpoint-60")
        for job in "explain", "scan":
            outcome = reporting(job, folder)
            assert outcome.status == 2 and outcome.report["verdict"] == "unchecked", outcome
            assert "checkpoint-60 could not be read whole" in outcome.stdout
            assert outcome.report["post_mortem"]["resume_from"] == f"{folder}/checkpoint-55"


def save(path, value=1.0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"fc.weight": torch.arange(1.0, 5) * value}, path)


def job_with_log(losses, folder="out", **more):
    for step in range(20, 101, 20):
        save(f"{folder}/step_{step}.pt")
    history = [
        {"step": step + 1, "loss": loss, **{key: values[step] for key, values in more.items()}}
        for step, loss in enumerate(losses)
    ]
    Path(folder, "trainer_state.json").write_text(json.dumps({"note": 'a "NaN', "log_history": history}))
    return explained(folder)


FALLING = [1 + 3 * 0.9**step + 0.05 * math.sin(step * step) for step in range(100)]


@pytest.mark.parametrize(
    "pattern",
    [
        "step_{}.pt",
        "model_{}.pth",
        "{}.pt",
        "gpt2_{}.pt",
        "iter_{:07}/model.pt",
        "4711/saved/ckpt-{}/model.pt",
        "epoch={}-val_loss=0.25.ckpt",
        "global_step{}/mp_rank_00_model_states.pt",
    ],
)
def test_checkpoints_are_taken_in_the_order_of_their_numbers(pattern):
    for step in 9, 80, 100, 700:
        save("out/" + pattern.format(step), math.nan if step >= 100 else 1)
    finding = explained("out/").report["findings"][0]
    assert ("out/" + pattern.format(80)).startswith(finding["last_good"])
    assert ("out/" + pattern.format(100)).startswith(finding["first_bad"])
    assert finding["last_good"] != finding["first_bad"] and finding["name"] == "fc.weight"


@pytest.mark.parametrize(
    ("losses", "verdict", "cause", "step"),
    [
        (FALLING[:50] + [math.nan] * 50, "fault", "non-finite-in-log", 51),
        (FALLING[:50] + [math.inf] * 50, "fault", "non-finite-in-log", 51),
        ([*FALLING[:15], 30.0, *FALLING[16:50]] + [29.0] * 50, "warning", "divergence", 51),
        (FALLING[:50] + [29.0] * 50, "warning", "divergence", 51),
        (FALLING[:50] + [1.5 * 1.05**step for step in range(50)], "warning", "divergence", 51),
    ],
)
def test_finite_checkpoints_do_not_excuse_the_loss(losses, verdict, cause, step):
    outcome = job_with_log(losses)
    finding = outcome.report["findings"][0]
    assert (outcome.report["verdict"], finding["cause"], finding["chart_step"]) == (verdict, cause, step)
    assert ends(outcome) == ("step_40.pt", "step_60.pt")


def test_a_nan_that_trainer_logs_as_zero():
    outcome = job_with_log(FALLING[:50] + [0.0] * 50, grad_norm=[1.0] * 50 + [math.nan] * 50)
    assert outcome.status == 1 and "logged as 0" in outcome.stdout


def test_what_the_loss_got_over():
    outcome = job_with_log([*FALLING[:50], 30.0, *FALLING[51:]], grad_norm=[math.inf] * 3 + [1.0] * 97)
    assert outcome.report["verdict"] == "healthy" and "at step 51, and fell back" in outcome.stdout
    outcome = job_with_log([*FALLING[:50], math.nan, *FALLING[51:]])
    assert outcome.report["verdict"] == "warning" and ends(outcome) == ("step_40.pt", None)


def test_noisy_losses_are_healthy():
    random = np.random.default_rng(0)
    for count in 3, 12, 40, 1000:
        for losses in random.lognormal(0, 0.4, count), random.normal(0, 1, count):
            assert job_with_log(losses.tolist()).report["verdict"] == "healthy"


def test_a_resumed_run_replaces_the_log_that_it_went_back_on():
    for step in 40, 100:
        save(f"out/step_{step}.pt")
    for first, losses, status in (0, FALLING[:50] + [math.nan] * 70, 1), (40, FALLING[40:], 0):
        with SummaryWriter("out/logs") as writer:
            for step, loss in enumerate(losses, first):
                writer.add_scalar("Loss/train", loss, step, new_style=first > 0)
        assert explained("out").status == status


def test_weights_that_blew_up_with_no_log():
    for step, size in (10, 1), (20, 1.1), (30, 5), (40, 1e6):
        save(f"out/step_{step}.pt", size)
    outcome = explained("out")
    assert outcome.report["verdict"] == "warning" and ends(outcome) == ("step_30.pt", "step_40.pt")
    assert outcome.report["post_mortem"]["drift"][0]["first"] == "out/step_20.pt"
    assert outcome.report["post_mortem"]["resume_from"] == "out/step_20.pt"


def test_optimizer_state_in_one_checkpoint_is_named_only_if_the_order_is_known():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    by_kind = sorted(model.parameters(), key=torch.Tensor.dim)
    Path("out").mkdir()
    for parameters, name in (
        (model.parameters(), "exp_avg of model.1.weight"),
        (by_kind, "optimizer.state.2.exp_avg"),
    ):
        optimizer = torch.optim.Adam(parameters)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        optimizer.state_dict()["state"][2]["exp_avg"].fill_(math.nan)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "out/step_1.pt")
        assert f": {name} holds NaN" in explained("out").stdout


@pytest.mark.parametrize("name", ["step_30.pt", "final.h5", "checkpoint-30/__0_0.distcp", "params.pkl"])
def test_weights_that_are_not_read_are_never_healthy(name):
    save("out/step_10.pt")
    save("out/step_20.pt")
    Path("out", name).parent.mkdir(exist_ok=True)
    Path("out", name).write_bytes(b"\x80 not that format")
    outcome = explained("out")
    assert outcome.status == 2 and outcome.report["verdict"] == "unchecked" and name in outcome.stdout


def test_a_fault_outranks_a_torn_checkpoint_and_a_final_model_counts():
    save("out/step_10.pt")
    save("out/final.pt", math.nan)
    Path("out/step_20.pt").touch()
    outcome = explained("out")
    assert (
        outcome.status == 1 and ends(outcome) == ("step_10.pt", "final.pt") and "step_20.pt" in outcome.stdout
    )


def test_runs_in_one_folder_are_kept_apart():
    for run, step, value in (0, 10, 1), (0, 30, math.nan), (1, 20, 1):
        save(f"out/version_{run}/checkpoints/step={step}.ckpt", value)
    outcome = explained("out")
    assert ends(outcome) == ("step=10.ckpt", "step=30.ckpt")
    assert outcome.report["post_mortem"]["other_runs"] == [{"path": "out/version_1", "verdict": "healthy"}]


BAD_STATES = {
    "cut short": lambda: '{"log_history": [{"loss": NaN',
    "32 levels": lambda: "[" * 100_000,
    "100000000 bytes": lambda: " " * 100_000_001,
    "10000 values": lambda: '{"log_history": [{' + '"a": 1,' * 10_001,
    "10000 curves": lambda: json.dumps({"log_history": [{"step": 1, f"loss{n}": 1} for n in range(10_001)]}),
}


@pytest.mark.parametrize("cause", BAD_STATES)
def test_a_log_that_cannot_be_read(cause):
    save("out/step_10.pt")
    Path("out/trainer_state.json").write_text(BAD_STATES[cause]())
    outcome = command("explain", "out", under=CAPPED)
    Path("out/trainer_state.json").unlink()
    assert outcome.status == 2 and cause in outcome.stdout and "trainer_state.json" in outcome.stdout, outcome


def test_other_findings_name_no_checkpoint():
    save("model.pt", math.nan)
    assert ends(reporting("scan", "model.pt")) == (None, None)


def test_a_terminal_gets_progress():
    save("out/step_10.pt")
    ours, theirs = pty.openpty()
    with subprocess.Popen([WHYNAN, "explain", "out"], stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert re.match(rb"(\rscanning \[#+ *\] +\d+%[^\r]*)+\r +\rwhynan: ", shown), shown
