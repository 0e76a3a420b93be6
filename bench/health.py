"""Prints how the health kernels compare with a plain read of memory, with torch and with NumPy.

Each ratio is the median over rounds in which both sides run back to back on the same 256 MB.
"""

from __future__ import annotations

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from whynan._health import borrow

import whynan
from whynan import _core

BYTES = 256 << 20
ROUNDS = 21
SLOW_ROUNDS = 5
FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu", "e4m3", "e3m4", "e4m3b11fnuz")
FLOATS = ("float64", "float32", "float16", "bfloat16", *(f"float8_{name}" for name in FLOAT8))

Work = Callable[[], object]


@dataclass
class Row:
    work: str
    ratio: float
    target: float
    speed: float  # GB/s
    baseline_speed: float

    def __str__(self) -> str:
        show = "{:.0%}".format if self.target < 1 else "{:.0f}\N{MULTIPLICATION SIGN}".format
        result = "met" if self.ratio >= self.target else "missed"
        speeds = f"{self.speed:.1f} | {self.baseline_speed:.2f}"
        return f"| {self.work} | {speeds} | {show(self.ratio)} | ≥ {show(self.target)} | {result} |"


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(works: list[Work], rounds: int) -> list[list[float]]:
    """The times of each work. The order is shuffled, so that none always inherits the same cache."""
    times: list[list[float]] = [[] for _ in works]
    for turn in range(rounds):
        for index in np.random.default_rng(turn).permutation(len(works)):
            times[index].append(seconds(works[index]))
    return times


def compare(name: str, target: float, ours: list[float], baseline: list[float]) -> Row:
    ratio = statistics.median(theirs / mine for mine, theirs in zip(ours, baseline, strict=True))
    return Row(name, ratio, target, *(BYTES / statistics.median(times) / 1e9 for times in (ours, baseline)))


def plain_reads(library: ctypes.CDLL, x: Any, threads: int) -> list[Work]:
    arguments = ctypes.c_void_p(x.ctypes.data), ctypes.c_int64(x.nbytes), threads
    return [partial(library.plain_read, *arguments, method) for method in range(library.plain_read_methods())]


def fill(memory: Any, dtype: str, masked: bool = False) -> Any:
    """Fills `memory` with normally distributed values; if `masked`, half of them, at random, are -inf."""
    random = np.random.default_rng(0)
    values = random.standard_normal(1 << 20)
    if dtype.endswith("fnu"):  # it has no sign
        values = np.abs(values)
    if masked:
        values[random.random(values.size) < 0.5] = -np.inf
    x = memory.view(getattr(ml_dtypes, dtype, dtype))
    memory.reshape(-1, values.size * x.itemsize)[:] = values.astype(x.dtype).view(np.uint8)
    return x


def against_plain_read(library: ctypes.CDLL, memory: Any, dtype: str) -> Iterator[Row]:
    x = fill(memory, dtype)
    array, _ = borrow(x)
    for threads in (1, 2):
        ours: list[Work] = [partial(array.check, dtype, threads), partial(whynan.health, x, threads)]
        check, summary, *reads = race(ours + plain_reads(library, x, threads), ROUNDS)
        best_read = min(reads, key=statistics.median)
        label = f"{dtype}, {threads} thread{'s' * (threads > 1)}, against a plain read"
        yield compare(f"check, {label}", 0.95, check, best_read)
        yield compare(f"summary, {label}", 0.9 if x.itemsize >= 4 else 0.6, summary, best_read)


# Both rivals are given their best case: they copy out the finite values only if there are others.


def torch_summary(x: torch.Tensor) -> object:
    finite = torch.isfinite(x)
    counts = []
    if not finite.all():
        counts = [torch.count_nonzero(mask) for mask in (x.isnan(), x.isneginf(), x.isposinf())]
        x = x[finite]
    counts += [torch.count_nonzero(mask) for mask in (x < 0, x == 0, x.abs() < torch.finfo(x.dtype).tiny)]
    return counts, x.aminmax(), torch.var_mean(x, correction=0)


def numpy_summary(x: Any) -> object:
    finite = np.isfinite(x)
    counts = []
    if not finite.all():
        counts = [np.count_nonzero(mask) for mask in (np.isnan(x), x == -np.inf, x == np.inf)]
        x = x[finite]
    counts += [np.count_nonzero(mask) for mask in (x < 0, x == 0, np.abs(x) < np.finfo(x.dtype).tiny)]
    return counts, x.min(), x.max(), x.mean(dtype=np.float64), x.var(dtype=np.float64)


def against_libraries(memory: Any) -> Iterator[Row]:
    x = fill(memory, "float32")
    torch.set_num_threads(1)
    works: list[Work] = [
        partial(torch_summary, torch.from_numpy(x)),
        partial(whynan.health, x, 1),
        partial(numpy_summary, x),
    ]
    in_torch, ours, in_numpy = race(works, SLOW_ROUNDS)
    yield compare("summary, float32, 1 thread, against torch ops", 35, ours, in_torch)
    yield compare("summary, float32, 1 thread, against NumPy", 15, ours, in_numpy)


def against_finite(memory: Any) -> Iterator[Row]:
    other_memory = np.empty_like(memory)
    for dtype in ("float64", "float32", "float16", "bfloat16", "float8_e5m2"):
        tensors = fill(other_memory, dtype, masked=True), fill(memory, dtype)
        masked, finite = race([partial(whynan.health, x, 1) for x in tensors], ROUNDS)
        yield compare(f"summary, {dtype}, half -inf, 1 thread, against finite", 0.4, masked, finite)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build" / "dev")
    library_path = parser.parse_args().build / "bench" / "plain_read" / "libplain_read.so"
    if not library_path.exists():
        parser.error(f"{library_path} is missing; `./dev bench` builds it")
    library = ctypes.CDLL(str(library_path))

    padded = np.empty(BYTES + 64, np.uint8)
    memory = padded[-padded.ctypes.data % 64 :][:BYTES]  # aligned, as torch's tensors are
    rows = [row for dtype in FLOATS for row in against_plain_read(library, memory, dtype)]
    rows.sort(key=lambda row: row.work.startswith("summary"))
    rows += [*against_libraries(memory), *against_finite(memory)]

    print(f"Health kernels on 256 MB, with {_core.instruction_set()}\n")
    print("| Work | GB/s | Baseline GB/s | Ratio | Target | Result |\n|---|---|---|---|---|---|")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
