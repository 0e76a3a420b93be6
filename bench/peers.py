"""Prints how each runtime's own checker does on the labelled programs of tests/zoo.

A checker gets a fault right if it stops the program, and the guilty line is anywhere in what it prints.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ZOO = Path(__file__).parents[1] / "tests" / "zoo"
CHECKERS = {
    "torch": ("detect_anomaly", "import torch; torch.autograd.set_detect_anomaly(True)"),
    "tensorflow": ("enable_check_numerics", "import tensorflow as tf; tf.debugging.enable_check_numerics()"),
    "jax": ("jax_debug_nans", "import jax; jax.config.update('jax_debug_nans', True)"),
}


def is_right(label: dict[str, Any], switch_on: str) -> bool:
    code = f"{switch_on}; import runpy; runpy.run_path({str(ZOO / label['script'])!r}, run_name='__main__')"
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run([sys.executable, "-c", code], cwd=scratch, capture_output=True, text=True)
    if label["healthy"]:
        return done.returncode == 0
    named = re.findall(rf'{re.escape(label["script"])}(?:", line |:|\W+L)(\d+)', done.stderr)
    return done.returncode != 0 and bool({label["line"], *label.get("also_lines", [])} & set(map(int, named)))


def main() -> None:
    labels = json.loads((ZOO / "manifest.json").read_text())
    print("| Checker | Quiet on healthy programs | Names the line of a fault |\n|---|---|---|")
    for framework, (name, switch_on) in CHECKERS.items():
        scores = []
        for healthy in (True, False):
            cases = [case for case in labels if (case["framework"], case["healthy"]) == (framework, healthy)]
            scores.append(f"{sum(is_right(case, switch_on) for case in cases)} of {len(cases)}")
        print(f"| `{name}` | {' | '.join(scores)} |", flush=True)


if __name__ == "__main__":
    main()
