"""Prints how early diverging runs are warned of, and what a healthy fine-tune of distilgpt2 is told."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHYNAN = Path(sys.executable).with_name("whynan")
PROGRAMS = (
    "tests/zoo/torch_linear_sgd.py",
    "examples/diverging_gpt.py",
    "bench/steps/finetune_distilgpt2.py",
)


def row(program: str, options: list[str]) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        words = [WHYNAN, "run", "--json", "report.json", *options, ROOT / program]
        stderr = subprocess.run(words, cwd=scratch, capture_output=True, text=True).stderr
        report = json.loads(Path(scratch, "report.json").read_text())
    assert report["program_status"] == 0, stderr
    warned = re.findall(r"^whynan: warning at step (\d+)", stderr, re.M)
    foretold = re.findall(r"^whynan: warning .* near step (\d+)", stderr, re.M)
    faults = [str(found["step"]) for found in report["findings"] if found["severity"] == "fault"]
    steps = " | ".join(", ".join(column) or "none" for column in (warned, foretold, faults))
    return f"| `{program}` | {report['steps']} | {steps} | {report['verdict']} |"


if __name__ == "__main__":
    print("| Program | Steps | Warned at | Foretold | Overflow at | Verdict |\n|---|---|---|---|---|---|")
    for program in PROGRAMS:
        print(row(program, sys.argv[1:]), flush=True)  # the arguments are those of `whynan run`
