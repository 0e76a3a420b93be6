"""Prints what `whynan run`, and each runtime's own checker, cost a step in TensorFlow, JAX and ONNX Runtime.

As in training.py, each side is a process, they take turns, and a ratio is the median of the rounds.
"""

from __future__ import annotations

import argparse
import re
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from training import WHYNAN, Side, median_ratio, take_turns

STEPS = Path(__file__).with_name("steps")


class Workload(NamedTuple):
    title: str
    script: str
    steps_a_round: int
    target: float
    options: tuple[str, ...] = ()


WORKLOADS = [
    Workload("TensorFlow, MLP", "tensorflow_mlp.py", 40, 1.3),
    Workload("TensorFlow, MLP, eager", "tensorflow_mlp.py", 5, 1.3, ("eager",)),
    Workload("TensorFlow, transformer", "tensorflow_transformer.py", 1, 1.10),
    Workload("JAX, MLP", "jax_mlp.py", 100, 1.2),
    Workload("JAX, transformer", "jax_transformer.py", 1, 1.10),
    Workload("ONNX Runtime, MLP", "onnxruntime_mlp.py", 200, 1.05),
    Workload("ONNX Runtime, MiniLM", "onnxruntime_transformer.py", 3, 1.05),
]


def measure(work: Workload, rounds: int, processes: int, scratch: Path) -> str:
    program = STEPS / work.script, *work.options
    starts = []
    for start in range(processes):
        plain = Side(sys.executable, *program)
        watched = Side(WHYNAN, "run", "--out", scratch / str(start), *program)
        starts.append(float(watched.greeting) / float(plain.greeting))
        if start < processes - 1:
            plain.close()
            watched.close()
    checker = Side(sys.executable, *program, "checker")
    sides = [plain, watched, checker]
    for _ in take_turns(sides, work.steps_a_round, rounds):
        memory = watched.peak_megabytes() / plain.peak_megabytes()
    for side in sides:
        side.close()
    ratios = median_ratio(watched, plain), median_ratio(checker, plain), statistics.median(starts), memory
    step = statistics.median(plain.times) / work.steps_a_round * 1e3
    shown = " | ".join(f"{ratio:.2f}\N{MULTIPLICATION SIGN}" for ratio in ratios)
    result = "met" if ratios[0] <= work.target else "missed"
    return f"| {work.title} | {step:.3g} ms | {shown} | ≤ {work.target} | {result} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regex that the workload's title must match")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--starts", type=int, default=3, help="processes to time the first step in")
    options = parser.parse_args()
    print("| Step | Unwatched | whynan | Own checker | whynan's first step | Peak memory | Target | Result |")
    print("|---|---|---|---|---|---|---|---|")
    for work in WORKLOADS:
        if re.search(options.only, work.title):
            with tempfile.TemporaryDirectory() as scratch:
                print(measure(work, options.rounds, options.starts, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
