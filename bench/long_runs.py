"""Prints how a run of a million steps keeps within its cap, and what runs that are killed at random hold."""

from __future__ import annotations

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow.dataset
import torch
import torch._dynamo  # or each forked process would import it with its optimizer

import whynan

WHYNAN = Path(sys.executable).with_name("whynan")
MB = 1 << 20
# What each killed run does between its steps: nothing, slow ops, or long sleeps.
PAUSES: list[Callable[[int], object]] = [
    lambda step: None,
    lambda step: time.sleep(0.3),
    lambda step: time.sleep(60 if step == 40 else 0.002),
]


def stepper(by_hand: bool) -> Callable[[float], None]:
    weight = torch.nn.Parameter(torch.ones(()))
    values = weight.detach()
    optimizer = None if by_hand else torch.optim.SGD([weight], lr=1e-6)

    def step(value: float) -> None:
        weight.grad = None
        (weight * torch.full((), value).sqrt()).backward()
        optimizer.step() if optimizer else values.sub_(weight.grad, alpha=1e-6)

    return step


def explain(folder: Path) -> dict[str, Any]:
    report = folder.with_suffix(".json")
    subprocess.run([WHYNAN, "explain", folder, "--json", report], capture_output=True)
    return dict(json.loads(report.read_text()))


def size_of(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*"):
        try:
            total += file.stat().st_size
        except FileNotFoundError:  # thinned since the listing
            continue
    return total


def resident(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def long_run(folder: Path, steps: int, cap: int) -> None:
    fault = steps - steps // 1000
    memory = folder.with_suffix(".memory")
    if (child := os.fork()) == 0:
        with whynan.watch(out=folder, max_trace_size=cap), memory.open("w", buffering=1) as log:
            step = stepper(by_hand=True)
            for number in range(steps):
                step(-1.0 if number == fault else 1.0)
                if (number + 1) % (steps // 10) == 0:
                    print(f"{resident(os.getpid()) / MB:.1f}", file=log)
        os._exit(0)
    largest = 0
    while os.waitpid(child, os.WNOHANG)[0] == 0:
        largest = max(largest, size_of(folder))
        time.sleep(0.05)
    report = explain(folder)
    found = report["findings"][0]
    assert (found["op"], found["step"], report["steps"]) == ("sqrt", fault, steps), report
    assert largest <= cap
    print(f"{steps:,} steps and {report['ops']:,} ops under a cap of {cap / MB:.0f} MiB")
    print(f"  largest size seen {largest / MB:.1f} MiB, final {size_of(folder) / MB:.1f} MiB")
    print(f"  resident MiB after each tenth: {', '.join(memory.read_text().split())}")
    print(f"  blamed {found['op']} at step {found['step']:,}")


def killed_run(folder: Path, pause: Callable[[int], object], seconds: float) -> float:
    """How long before the kill the first step that the trace lacks had ended."""
    log = folder.with_suffix(".times")
    log.touch()
    if (child := os.fork()) == 0:
        with whynan.watch(out=folder, max_trace_size=MB // 4), log.open("w", buffering=1) as times:
            step = stepper(by_hand=False)
            for number in range(sys.maxsize):
                step(1.0)
                print(time.monotonic(), file=times)
                pause(number)
    while log.stat().st_size == 0:
        time.sleep(0.01)
    time.sleep(seconds)
    killed = time.monotonic()
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)

    report = explain(folder)
    assert report["verdict"] == "unchecked" and report["cut_short"], report
    tables = folder.with_suffix(".tables")
    subprocess.run(
        [WHYNAN, "export", folder, "--to", "parquet", "-o", tables], capture_output=True, check=True
    )
    last_event = max(pyarrow.dataset.dataset(tables / "events").to_table(["step"])["step"].to_pylist())
    lacking = log.read_text().split()[min(report["steps"], last_event + 1) :]
    return max(killed - float(lacking[0]), 0) if lacking else 0


def killed_runs(folder: Path, count: int) -> None:
    rng = random.Random(0)
    losses = [
        killed_run(folder / f"killed{number}", PAUSES[number % len(PAUSES)], rng.uniform(1, 2))
        for number in range(count)
    ]
    assert max(losses) < 1, losses
    print(f"{count} killed runs all opened; the most that one lacked was its last {max(losses):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--cap", type=int, default=32, help="in MiB")
    parser.add_argument("--kills", type=int, default=100)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        if options.steps:
            long_run(Path(scratch, "long"), options.steps, options.cap * MB)
        if options.kills:
            killed_runs(Path(scratch), options.kills)


if __name__ == "__main__":
    main()
