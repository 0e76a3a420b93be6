"""Prints how `whynan scan` compares with a plain mapped read and with torch, on 2 GB in the page cache.

whynan is timed as a whole process, with and without the Python that a wheel's command starts first. Its
rivals are timed inside this process, with their imports done.
"""

from __future__ import annotations

import argparse
import ctypes
import mmap
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from health import Work, race
from safetensors.torch import load_file, save_file

BYTES = 2 << 30
WHYNAN = Path(sys.executable).with_name("whynan")
WIDTH = 2048
PROGRAMS = {
    "native": [WHYNAN],
    "through Python": [sys.executable, "-c", "from _whynan_launcher import main; main()"],
}


def write_model(path: Path, dtype: torch.dtype) -> None:
    """A transformer's mix of sizes: one large embedding, and layers of matrices and vectors."""
    layer = {"qkv": 3 * WIDTH, "out": WIDTH, "up": 4 * WIDTH, "down": 4 * WIDTH, "norm": 1, "bias": 1}
    source = (torch.randn(16 * WIDTH, WIDTH) * 0.02).to(dtype)
    tensors = {"embedding.weight": source}
    left = BYTES - source.nbytes
    while left > 0:
        for name, rows in layer.items():
            tensor = source[: min(rows, left // source[0].nbytes)].clone()
            tensors[f"layers.{len(tensors) // len(layer)}.{name}.weight"] = tensor
            left -= tensor.nbytes
    save_file(tensors, path)
    os.sync()


def scan(program: list[str | Path], path: Path) -> None:
    subprocess.run([*program, "scan", path], check=True, stdout=subprocess.DEVNULL)


def mapped_read(library: ctypes.CDLL, path: Path, method: int) -> None:
    threads = len(os.sched_getaffinity(0))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        start = ctypes.c_void_p(np.frombuffer(mapped, np.uint8).ctypes.data)
        library.plain_read(start, ctypes.c_int64(BYTES - BYTES % (1024 * threads)), threads, method)


def load_and_check(path: Path) -> None:
    assert all(torch.isfinite(tensor).all() for tensor in load_file(path).values())


def private_megabytes(program: list[str | Path], path: Path) -> float:
    """The most anonymous memory seen while the command runs. The file's mapped pages are the kernel's."""
    most = 0
    with subprocess.Popen([*program, "scan", path], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                most = max(most, int(found[1]))
            time.sleep(0.001)
    return most * 1024 / 1e6


def measure(library: ctypes.CDLL, path: Path, rounds: int) -> Iterator[list[str]]:
    works: list[Work] = [partial(load_and_check, path)]
    works += [partial(scan, program, path) for program in PROGRAMS.values()]
    works += [partial(mapped_read, library, path, method) for method in range(library.plain_read_methods())]
    in_torch, *others = race(works, rounds)
    best_read = min(others[len(PROGRAMS) :], key=statistics.median)
    for (name, program), ours in zip(PROGRAMS.items(), others, strict=False):
        of_read, of_torch = (np.median(np.divide(times, ours)) for times in (best_read, in_torch))
        seconds = [f"{statistics.median(times):.3f} s" for times in (ours, best_read, in_torch)]
        ratios = f"{of_read:.0%}", f"{of_torch:.1f}\N{MULTIPLICATION SIGN}"
        yield [name, *seconds, *ratios, f"{private_megabytes(program, path):.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build" / "dev")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    library = ctypes.CDLL(str(options.build / "bench" / "plain_read" / "libplain_read.so"))

    print("| 2 GB of | whynan | Mapped read | torch | Against the read | Against torch | Private memory |")
    print("|---|---|---|---|---|---|---|\n| Target | | | | ≥ 70% | ≥ 10\N{MULTIPLICATION SIGN} | < 200 MB |")
    with tempfile.TemporaryDirectory() as folder:
        for dtype in ("float32", "bfloat16"):
            path = Path(folder, "model.safetensors")
            write_model(path, getattr(torch, dtype))
            for cells in measure(library, path, options.rounds):
                print(f"| {dtype},", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
