"""Prints what `whynan explain` costs on the trace of a large job, beside a plain read of its journals."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHYNAN = Path(sys.executable).with_name("whynan")
GENERATOR = ROOT / "build/dev/bench/many_ranks/many_ranks"
# Ranks, by the steps that each has run.
SIZES = {10: (256, 1024), 40: (1024,)}


def explain(trace: Path, ranks: int) -> tuple[float, float]:
    """Seconds and peak megabytes."""
    report = trace / "report.json"
    start = time.perf_counter()
    process = subprocess.Popen([WHYNAN, "explain", trace, "--json", report], stdout=subprocess.DEVNULL)
    usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - start
    (found,) = json.loads(report.read_text())["findings"]
    assert (found["op"], found["rank"], len(found["spread"]["ranks"])) == ("exp", ranks - 1, ranks - 1), found
    return seconds, usage.ru_maxrss / 1024


def measure(model: Path, ranks: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        events = int(subprocess.check_output([GENERATOR, model, scratch, str(ranks)]))
        os.sync()
        start = time.perf_counter()
        size = sum(len(journal.read_bytes()) for journal in Path(scratch).glob("*.journal"))
        read = time.perf_counter() - start
        seconds, memory = explain(Path(scratch), ranks)
    cost = f"{seconds:.2f} s | {seconds / read:.1f}× | {memory:.0f} MB"
    return f"| {ranks:,} | {events / 1e6:.1f} million | {size / 2**20:,.0f} MB | {cost} |"


def main() -> None:
    print("| Ranks | Events | Journals | `explain` | Against reading the journals | Peak memory |")
    print("|---|---|---|---|---|---|")
    for steps, sizes in SIZES.items():
        with tempfile.TemporaryDirectory() as model:
            job = [WHYNAN, "run", "--out", model, ROOT / "bench/steps/ddp_gpt2.py", str(steps)]
            subprocess.run(job, capture_output=True)
            for ranks in sizes:
                print(measure(Path(model), ranks), flush=True)


if __name__ == "__main__":
    main()
