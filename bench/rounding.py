"""Prints what following rounding error costs pretrained models in bfloat16, and the verdict on each.

The sides take turns as in training.py. The first passes, which `ops` shadows, are timed apart.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path

from training import WHYNAN, Side, median_ratio, take_turns

STEPS = Path(__file__).with_name("rounding_steps.py")
MODELS = "smollm2", "distilgpt2", "vit", "whisper", "smollm2-angles"
LEVELS = "ops", "shadow"
FIRST_PASSES = 2


def verdict_in(path: Path) -> str:
    report = json.loads(path.read_text())
    lines = [f"line {finding['stack'][0]['line']}" for finding in report["findings"]]
    return ", ".join([report["verdict"], *lines])


def measure(model: str, job: str, rounds: int, scratch: Path) -> str:
    plain = Side(sys.executable, STEPS, model, job)
    reports = [scratch / f"{level}.json" for level in LEVELS]
    ops, shadow = (
        Side(WHYNAN, "run", "--out", scratch / level, "--json", report, "--level", level, STEPS, model, job)
        for level, report in zip(LEVELS, reports, strict=True)
    )
    first = ops.run(FIRST_PASSES) / plain.run(FIRST_PASSES)
    sides = [plain, ops, shadow]
    list(take_turns(sides, 1, rounds, warm_ups=1))
    memory = [side.peak_megabytes() for side in sides]
    for side in sides:
        side.close(may_fail=side is not plain)
    ratios = first, median_ratio(ops, plain), median_ratio(shadow, plain), memory[2] / memory[0]
    cells = [f"{ratio:.2f}\N{MULTIPLICATION SIGN}" for ratio in ratios]
    cells.insert(2, f"{memory[1] - memory[0]:+.0f} MB of {memory[0]:.0f}")
    return f"| {model} | {job} | {' | '.join([*cells, *map(verdict_in, reports)])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MODELS)
    parser.add_argument("--job", choices=("inference", "training"))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(
        "| Model | Job | `ops` at first | Later | Memory | `shadow` | Memory | `ops` says | `shadow` says |"
    )
    print("|---" * 9 + "|")
    for model in [options.only] if options.only else MODELS:
        for job in [options.job] if options.job else ("inference", "training"):
            with tempfile.TemporaryDirectory() as scratch:
                print(measure(model, job, options.rounds, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
