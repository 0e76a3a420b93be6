"""Prints what `whynan run` and torch's `detect_anomaly` cost a training step, in time and in memory.

Each side is a process of its own. They take turns in shuffled order, and a ratio is the median of the rounds.
"""

from __future__ import annotations

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

STEPS = Path(__file__).with_name("training_steps.py")
WHYNAN = Path(sys.executable).with_name("whynan")


class Workload(NamedTuple):
    title: str
    steps_a_round: int
    target: float


WORKLOADS = {
    "gpt2": Workload("GPT-2, 4 layers, d 256, batch 8\N{MULTIPLICATION SIGN}128", 1, 1.05),
    "mlp": Workload("tiny MLP", 128, 1.25),
}


class Side:
    def __init__(self, *command: str | Path) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
        self.times: list[float] = []
        self.greeting = self._answer()

    def _answer(self) -> str:
        assert self.process.stdout and self.process.stderr
        return self.process.stdout.readline() or sys.exit(self.process.stderr.read())

    def run(self, steps: int) -> float:
        time.sleep(0.03)  # the last side's threads spin for a while
        print(steps, file=self.process.stdin, flush=True)
        return float(self._answer())

    def close(self, may_fail: bool = False) -> None:
        _, errors = self.process.communicate()
        if self.process.returncode not in (0, int(may_fail)):
            sys.exit(errors)

    def peak_megabytes(self) -> float:
        """The peak resident size of the process, and of the one that it started."""
        pid = self.process.pid
        pids = [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
        lines = [line for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines()]
        return sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


# The first sample for rounding lasts for a number of ops, so short steps need more rounds to get past it.
SHORT_STEP_WARM_UP = 4


def take_turns(sides: list[Side], steps: int, rounds: int, warm_ups: int = 4) -> Iterator[None]:
    """Warms up, past the passes that are first checked for rounding, and then yields after each round."""
    for side in sides:
        side.run(warm_ups * steps * (SHORT_STEP_WARM_UP if steps > 1 else 1))
    for turn in range(rounds):
        for side in random.Random(turn).sample(sides, len(sides)):
            side.times.append(side.run(steps))
        yield


def median_ratio(side: Side, plain: Side) -> float:
    return statistics.median(a / b for a, b in zip(side.times, plain.times, strict=True))


def measure(name: str, rounds: int, scratch: Path) -> tuple[str, str]:
    work = WORKLOADS[name]
    plain = Side(sys.executable, STEPS, name)
    ops, full, shadow = (
        Side(WHYNAN, "run", "--out", scratch / level, "--level", level, STEPS, name)
        for level in ("ops", "full", "shadow")
    )
    anomaly = Side(sys.executable, STEPS, name, "anomaly")
    sides = [plain, ops, full, shadow, anomaly]
    turns = take_turns(sides, work.steps_a_round, rounds)
    extra = [ops.peak_megabytes() - plain.peak_megabytes() for _ in turns]
    at_shadow = f"{shadow.peak_megabytes() / plain.peak_megabytes():.2f}\N{MULTIPLICATION SIGN}"
    for side in sides:
        side.close()

    ratios = [median_ratio(side, plain) for side in sides[1:]]
    step = statistics.median(plain.times) / work.steps_a_round * 1e3
    shown = " | ".join(f"{ratio:.2f}\N{MULTIPLICATION SIGN}" for ratio in ratios)
    memory = f"{extra[rounds // 4]:.0f} MB | {extra[-1]:.0f} MB"
    result = "met" if ratios[0] <= work.target else "missed"
    return (
        f"| {work.title} | {step:.3g} ms | {shown} | ≤ {work.target} | {result} |",
        f"| {work.title} | {rounds * work.steps_a_round} | {memory} | ≤ 64 MB | {at_shadow} |",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args()
    rows = []
    for name in [options.only] if options.only else WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(name, options.rounds, Path(scratch)))
    print("| Training step | Unwatched | `ops` | `full` | `shadow` | `detect_anomaly` | Target | Result |")
    print("|---|---|---|---|---|---|---|---|", *(row[0] for row in rows), sep="\n")
    print(
        "\n| Extra peak memory at `ops` | Steps | After a quarter | At the end | Target | All at `shadow` |"
    )
    print("|---|---|---|---|---|---|", *(row[1] for row in rows), sep="\n")


if __name__ == "__main__":
    main()
