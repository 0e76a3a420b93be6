"""Runs other projects' tests with and without whynan, and fails if a result, error or warning differs."""

import argparse
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from outcomes import differences

SIDE = Path(__file__).absolute().with_name("side.py")
WHYNAN = Path(sys.executable).with_name("whynan")
# The blind spots that are failures of whynan's, and not limits that its manual gives.
FAILURE = re.compile(r"whynan's failed|whynan failed|could not be probed|cannot hook|could not load")


@dataclass
class Suite:
    module: str
    quick: int  # how many groups; None for all
    standard: int | None
    tolerance: float = 0
    environment: dict = field(default_factory=dict)


SUITES = {
    "torch": Suite("torch_ops", 40, 300),
    "onnx": Suite("onnx_nodes", 40, None, environment={"ALLOW_RELEASED_ONNX_OPSET_ONLY": "0"}),
    "optax": Suite("optax_tests", 6, 40),
    "keras-tensorflow": Suite("keras_examples", 8, 60, environment={"KERAS_BACKEND": "tensorflow"}),
    # Probes can change what XLA fuses, and so the last bits.
    "keras-jax": Suite("keras_examples", 4, 30, 1e-5, {"KERAS_BACKEND": "jax"}),
}


@dataclass
class Side:
    groups: dict = field(default_factory=dict)  # None for one in which the process died
    reports: list = field(default_factory=list)
    problems: list = field(default_factory=list)


def read_records(path):
    groups = {}
    with open(path, "rb") as file:
        while file.peek(1):
            name, record = pickle.load(file)
            groups[name] = record
    return groups


def run_side(suite, choice, is_watched):
    """If the process dies in a group, another goes on with the next."""
    side = Side()
    with tempfile.TemporaryDirectory() as scratch:
        records, report = Path(scratch, "records"), Path(scratch, "report.json")
        records.touch()
        launcher = [WHYNAN, "run", "--json", report, "--"] if is_watched else []
        environment = {**os.environ, "PYTHONHASHSEED": "0", "KERAS_HOME": scratch, **suite.environment}
        while True:
            done = list(side.groups)
            job = dict(module=suite.module, records=str(records), is_watched=is_watched, done=done, **choice)
            process = subprocess.run(
                [*launcher, sys.executable, SIDE, json.dumps(job)],
                cwd=scratch,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
            )
            status = process.returncode
            if is_watched and report.exists():
                side.reports.append(json.loads(report.read_text()))
                status = side.reports[-1]["program_status"]
                report.unlink()
            side.groups = read_records(records)
            if status == 0:
                return side
            last = [*side.groups][-1] if len(side.groups) > len(done) else None
            if last is None or side.groups[last] is not None:
                side.problems.append(f"ended with status {status}, in no group:\n{process.stderr[-2000:]}")
                return side
            print(f"  {'watched' if is_watched else 'unwatched'}, {last} ended with status {status}:")
            print(process.stderr[-1000:], flush=True)


def compare(plain, watched, tolerance):
    yield from (f"the unwatched side {problem}" for problem in plain.problems)
    yield from (f"the watched side {problem}" for problem in watched.problems)
    failures = set()
    for group in plain.groups | watched.groups:
        expected, found = plain.groups.get(group), watched.groups.get(group)
        if expected is None or found is None:
            if expected is not found:
                yield f"{group}: only the {'unwatched' if expected else 'watched'} side got through it"
            continue
        yield from differences(expected["cases"], found["cases"], tolerance, group)
        if not found["watch"]["ops"]:
            yield f"{group}: the framework was not watched after it"
        new = set(filter(FAILURE.search, found["watch"]["unwatched"])) - failures
        yield from (f"{group}: {what}" for what in new)
        failures |= new
    yield from set(filter(FAILURE.search, blind_spots(watched))) - failures
    if not any(outcome["error"] is None for outcome in outcomes(plain)):
        yield "no case ran without an error"
    elif ops_in_cases(watched) <= 0:
        yield "whynan saw no op of any case"


def outcomes(side):
    return [outcome for group in side.groups.values() if group for outcome in group["cases"].values()]


def blind_spots(side):
    return sorted({gap["what"] for report in side.reports for gap in report["unwatched"]})


def ops_in_cases(side):
    touches = sum(group["watch"]["ops"] for group in side.groups.values() if group)
    return sum(report["ops"] for report in side.reports) - touches


def check(suite, count=None, seed=0, pattern=""):
    """Both sides, and the differences."""
    choice = {"count": count, "seed": seed, "pattern": pattern}
    with ThreadPoolExecutor() as pool:
        plain, watched = pool.map(lambda is_watched: run_side(suite, choice, is_watched), (False, True))
    return plain, watched, list(compare(plain, watched, suite.tolerance))


def main():
    parser = argparse.ArgumentParser(prog="./dev conformance", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"among {', '.join(SUITES)}")
    parser.add_argument("--size", choices=["quick", "standard", "all"], default="standard")
    parser.add_argument("--seed", type=int, default=0, help="chooses the groups")
    parser.add_argument("--match", default="", metavar="REGEX", help="only groups with such a name")
    parser.add_argument(
        "--verbose", action="store_true", help="also list slow groups, errors and blind spots"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    total = 0
    for name in options.suites or SUITES:
        start, suite = time.monotonic(), SUITES[name]
        plain, watched, found = check(suite, getattr(suite, options.size, None), options.seed, options.match)
        errors = [outcome["error"] for outcome in outcomes(plain) if outcome["error"]]
        print(
            f"{name}: {len(outcomes(plain))} cases in {len(plain.groups)} groups, "
            f"{len(errors)} of which raise unwatched; {ops_in_cases(watched)} ops watched; "
            f"{len(found)} differences"
            f" ({time.monotonic() - start:.0f} s)"
        )
        if options.verbose:
            times = sorted((group["seconds"], name) for name, group in watched.groups.items() if group)
            print("  slowest:", ", ".join(f"{name} ({seconds:.1f} s)" for seconds, name in times[:-6:-1]))
            for error in sorted({f"{error!r:.160}" for error in errors}):
                print(f"  error: {error}")
            for what in blind_spots(watched):
                print(f"  blind spot: {what}")
        print("".join(f"  DIFFERENT {line}\n" for line in found), end="", flush=True)
        total += len(found)
    return 1 if total else 0


if __name__ == "__main__":
    sys.exit(main())
