"""Prints what `whynan run --level sentinel` costs a training step, in time and in memory.

The two sides take turns, in pairs. Each start of the two processes gives the geometric mean of its pairs, so
the sampled steps count. The interval is over the starts, since each has its own memory layout.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from typing import NamedTuple

from training import STEPS, WHYNAN, WORKLOADS, Side, take_turns

# Student's t for 95%, by the number of starts.
T_VALUES = {4: 3.182, 8: 2.365, 16: 2.131}
MEMORY_TARGET = 1.05
# A start has a multiple of 64 steps, which is the period of the samples.
PLANS = {"gpt2": (1, 64, 1.01), "mlp": (64, 32, 1.10)}  # steps a turn, pairs a start, target


class Start(NamedTuple):
    step_seconds: float
    time: float
    memory: float


def start(name: str) -> Start:
    steps, pairs, _ = PLANS[name]
    with tempfile.TemporaryDirectory() as scratch:
        plain = Side(sys.executable, STEPS, name)
        watched = Side(WHYNAN, "run", "--out", scratch, "--level", "sentinel", STEPS, name)
        list(take_turns([plain, watched], steps, pairs))
        memory = watched.peak_megabytes() / plain.peak_megabytes()
        plain.close()
        watched.close()
    ratio = statistics.geometric_mean(watched.times) / statistics.geometric_mean(plain.times)
    return Start(statistics.mean(plain.times) / steps, ratio, memory)


def interval(ratios: list[float], target: float) -> str:
    mean = statistics.mean(ratios)
    half = T_VALUES[len(ratios)] * statistics.stdev(ratios) / len(ratios) ** 0.5
    return f"{mean:.3f}× ± {half:.3f} | ≤ {target:.2f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PLANS)
    parser.add_argument("--starts", type=int, choices=T_VALUES, default=8)
    options = parser.parse_args()
    # By chance, glibc gives one process's pages back at each step and not another's, which swamps 1%.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(32 << 20), MALLOC_TRIM_THRESHOLD_=str(2 << 30))
    print(
        "| Step | Unwatched | Pairs | Time | Target | Peak memory | Target |\n|---|---|---|---|---|---|---|"
    )
    for name in [options.only] if options.only else PLANS:
        _, pairs, target = PLANS[name]
        starts = [start(name) for _ in range(options.starts)]
        step = statistics.median(one.step_seconds for one in starts) * 1e3
        time = interval([one.time for one in starts], target)
        memory = interval([one.memory for one in starts], MEMORY_TARGET)
        print(f"| {WORKLOADS[name].title} | {step:.3g} ms | {pairs * len(starts)} | {time} | {memory} |")


if __name__ == "__main__":
    main()
