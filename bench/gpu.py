"""Prints how whynan on a GPU compares with a device copy, with torch's ops and with an unwatched step.

Each ratio is the median over rounds in which both sides run back to back. Every time is the host's, and
includes the launch and the wait for the result.
"""

from __future__ import annotations

import argparse
import importlib.util
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from training import STEPS, Side
from whynan._health import borrow

FLOATS = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
TIMES = "\N{MULTIPLICATION SIGN}"
STEP_TARGET = 1.05

Work = Callable[[], object]


class Setting(NamedTuple):
    device: str
    bytes: int
    rounds: int
    model: str
    model_title: str
    steps_a_round: int
    step_rounds: int


# The rounds of the training step add up to 256 steps, of which whynan samples one.
GPU = Setting("cuda", 1 << 30, 41, "gpt2_124m", f"GPT-2 124M, batch 8{TIMES}1024", 16, 16)
TINY = Setting("cpu", 1 << 22, 3, "mlp", "tiny MLP", 4, 3)


def race(works: list[Work], setting: Setting) -> list[list[float]]:
    """The times of each work, after two rounds that load the kernels."""
    wait = torch.get_device_module(setting.device).synchronize
    times: list[list[float]] = [[] for _ in works]
    for turn in range(setting.rounds + 2):
        for index in random.Random(turn).sample(range(len(works)), len(works)):
            wait()
            start = time.perf_counter()
            works[index]()
            wait()
            times[index].append(time.perf_counter() - start)
    return [kept[2:] for kept in times]


def row(work: str, target: float, ours: list[float], baseline: list[float]) -> str:
    """Compares speeds in GB/s."""
    ratio = statistics.median(mine / theirs for mine, theirs in zip(ours, baseline, strict=True))
    show = "{:.0%}".format if target < 1 else f"{{:.1f}}{TIMES}".format
    speeds = f"{statistics.median(ours):.1f} | {statistics.median(baseline):.1f}"
    return (
        f"| {work} | {speeds} | {show(ratio)} | ≥ {show(target)} | {'met' if ratio >= target else 'missed'} |"
    )


def torch_summary(x: torch.Tensor) -> object:
    """The rival's best case: all values are finite, so none has to be copied out."""
    assert torch.isfinite(x).all()
    counts = [torch.count_nonzero(mask) for mask in (x < 0, x == 0, x.abs() < torch.finfo(x.dtype).tiny)]
    return counts, x.aminmax(), torch.var_mean(x, correction=0)


def kernel_rows(name: str, setting: Setting) -> Iterator[str]:
    def speeds(works: list[Work]) -> list[list[float]]:
        return [[setting.bytes / 1e9 / seconds for seconds in times] for times in race(works, setting)]

    element = getattr(torch, name)
    x = torch.randn(setting.bytes // element.itemsize, device=setting.device).to(element)
    array, dtype = borrow(x)
    summarize = partial(array.summarize, dtype, 0)
    assert summarize().count == x.numel()
    copy_out = partial(torch.empty_like(x).copy_, x)
    # The copy races alone: it leaves the cache full of writes, which the next work would pay for.
    (copy,) = speeds([copy_out])
    check, summary = speeds([partial(array.check, dtype, 0), summarize])
    read_and_written = [2 * speed for speed in copy]
    yield row(f"check, {name}, against a device copy", 0.9, check, read_and_written)
    yield row(f"summary, {name}, against a device copy", 0.8, summary, read_and_written)
    if element.itemsize > 1:  # torch lacks these ops for float8
        yield row(f"summary, {name}, against torch ops", 10, *speeds([summarize, partial(torch_summary, x)]))


def training_row(setting: Setting, trace: str) -> str:
    loop = STEPS, setting.model, setting.device, "bfloat16"
    sides = Side(sys.executable, *loop), Side(sys.executable, "-m", "whynan", "run", "--out", trace, *loop)
    for side in sides:
        side.run(setting.steps_a_round)
    for turn in range(setting.step_rounds):
        for side in random.Random(turn).sample(sides, len(sides)):
            side.times.append(side.run(setting.steps_a_round))
    for side in sides:
        _, errors = side.process.communicate()
        if side.process.returncode != 0:  # as it is when the run went unchecked
            sys.exit(errors)
    plain, watched = (side.times for side in sides)
    ratio = statistics.median(a / b for a, b in zip(watched, plain, strict=True))
    steps = " | ".join(
        f"{statistics.median(t) / setting.steps_a_round * 1e3:.3g} ms" for t in (plain, watched)
    )
    in_all = sum(watched) / sum(plain)
    result = "met" if in_all <= STEP_TARGET else "missed"
    title = f"{setting.model_title}, bfloat16 autocast"
    return f"| {title} | {steps} | {ratio:.3f}{TIMES} | {in_all:.3f}{TIMES} | ≤ {STEP_TARGET} | {result} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("kernels", "training"))
    parser.add_argument("--tiny", action="store_true", help="a small run on the CPU, to try this script")
    options = parser.parse_args()
    if not options.tiny and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    setting = TINY if options.tiny else GPU
    print(f"{'CPU' if options.tiny else torch.cuda.get_device_name()}, torch {torch.__version__}")

    if options.only != "training":
        print(f"\n| Work on {setting.bytes >> 20} MB | GB/s | Baseline GB/s | Ratio | Target | Result |")
        print("|---|---|---|---|---|---|")
        for name in FLOATS:
            print(*kernel_rows(name, setting), sep="\n", flush=True)
        torch.cuda.empty_cache()
    if options.only == "kernels":
        return
    if importlib.util.find_spec("transformers") is None:
        print("\nThe training step is left out: it needs transformers.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        measured = training_row(setting, f"{scratch}/trace")
    print("\n| Training step | Unwatched | `ops` | Median round | All rounds | Target | Result |")
    print("|---|---|---|---|---|---|---|")
    print(measured)


if __name__ == "__main__":
    main()
