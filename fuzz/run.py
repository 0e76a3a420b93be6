"""Fuzzes each target in turn, and prints a line for it. `./dev fuzz` calls it with [SECONDS] [TARGET...]."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

FUZZER = Path("build/fuzzer/fuzz/fuzzer")
WORK = Path("build/fuzz")
LIMITS = ["-rss_limit_mb=1024", "-timeout=30"]
# Leaks are looked for once, at the end.
FOR_SPEED = ["-entropic_scale_per_exec_time=1", "-detect_leaks=0", "-print_funcs=0"]
SANITIZERS = {
    # Freed memory in quarantine would count against the limit.
    "ASAN_OPTIONS": "quarantine_size_mb=32:malloc_context_size=2:allocator_release_to_os_interval_ms=-1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}


def finds_nothing(target: str, seconds: int) -> bool:
    corpus, findings, log = WORK / "corpus" / target, WORK / "findings" / target, WORK / f"{target}.log"
    for folder in corpus, findings:
        folder.mkdir(parents=True, exist_ok=True)
    inputs = [
        folder for folder in (corpus, WORK / "seeds" / target, Path("fuzz/cases", target)) if folder.exists()
    ]
    options = [f"-max_total_time={seconds}", f"-artifact_prefix={findings}/", "-print_final_stats=1"]
    with log.open("w") as output:
        fuzzer = subprocess.Popen(
            [FUZZER, *LIMITS, *FOR_SPEED, *options, *inputs],
            env={**SANITIZERS, **os.environ, "WHYNAN_FUZZ": target},
            stdout=output,
            stderr=output,
        )
        _, status, usage = os.wait4(fuzzer.pid, 0)
    shutil.rmtree(f"/dev/shm/whynan-fuzz-{fuzzer.pid}", ignore_errors=True)  # a crash leaves it

    def last(pattern: str) -> str:
        return ["?", *re.findall(pattern, log.read_text(errors="replace"))][-1]

    runs, edges, finding = last(r"executed_units: +(\d+)"), last(r" cov: (\d+)"), last(r"written to (\S+)")
    outcome = "nothing found" if status == 0 else f"FOUND {finding}; see {log}"
    spent = usage.ru_utime + usage.ru_stime
    print(f"{target:14}{spent:5.0f} CPU s {runs:>9} runs {edges:>6} edges  {outcome}", flush=True)
    return status == 0


def main(words: list[str]) -> int:
    seconds = int(words.pop(0)) if words and words[0].isdigit() else 600
    known = sorted(folder.name for folder in (WORK / "seeds").iterdir())
    if seconds == 0 or not set(words) <= set(known):
        print(f"usage: ./dev fuzz [SECONDS above 0] [TARGET...], from {' '.join(known)}", file=sys.stderr)
        return 2
    results = [finds_nothing(target, seconds) for target in words or known]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
