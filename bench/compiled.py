"""Prints what `whynan run` costs a training step whose model is compiled by torch.compile.

The sides take turns as in training.py. The first one fills Inductor's cache for the second.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile

from training import STEPS, WHYNAN, WORKLOADS, Side, median_ratio, take_turns

TARGET = 1.10


def measure(name: str, rounds: int, scratch: str) -> str:
    work = WORKLOADS[name]
    plain = Side(sys.executable, STEPS, name, "compiled")
    watched = Side(WHYNAN, "run", "--out", scratch, STEPS, name, "compiled")
    sides = [plain, watched]
    turns = take_turns(sides, work.steps_a_round, rounds)
    extra = [watched.peak_megabytes() - plain.peak_megabytes() for _ in turns]
    for side in sides:
        side.close()
    ratio = median_ratio(watched, plain)
    step = statistics.median(plain.times) / work.steps_a_round * 1e3
    target = f"≤ {TARGET:.2f}, {'met' if ratio <= TARGET else 'missed'}" if name == "gpt2" else "none"
    shown = f"{ratio:.2f}\N{MULTIPLICATION SIGN}"
    return f"| {work.title} | {step:.3g} ms | {shown} | {target} | {extra[-1]:.0f} MB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args()
    print("| Compiled training step | Unwatched | `ops` | Target | Extra peak memory |")
    print("|---|---|---|---|---|")
    for name in [options.only] if options.only else WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(name, options.rounds, scratch), flush=True)


if __name__ == "__main__":
    main()
