"""`whynan instrument` and `strip` on large graphs, beside protobuf's own parse and write of the input."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
from tensorboard.compat.proto.graph_pb2 import GraphDef

WHYNAN = Path(sys.executable).with_name("whynan")
ROUNDS = 3
# Linux counts the memory of the process that forks a child as the child's, so a small one does it.
MEASURE = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"


def tf_chain(count: int, weight_bytes: int) -> Any:
    graph = GraphDef()
    weights = graph.node.add(name="layer_0/op", op="Const")
    weights.attr["dtype"].type = 1
    weights.attr["value"].tensor.tensor_content = bytes(weight_bytes)
    for index in range(1, count):
        node = graph.node.add(name=f"layer_{index}/op", op="AddV2", input=[f"layer_{index - 1}/op"])
        node.attr["T"].type = 1
        if index % 10 == 0:
            node.op = "CheckNumerics"
            node.attr["message"].s = b"checked"
        else:
            node.input.append(f"layer_{index // 2}/op")
    return graph


def onnx_chain(count: int, weight_bytes: int) -> Any:
    model = onnx.ModelProto(ir_version=8, opset_import=[{"version": 18}])
    model.graph.initializer.add(name="layer_0", data_type=1, raw_data=bytes(weight_bytes))
    for index in range(1, count):
        inputs = f"layer_{index - 1}", f"layer_{index // 2}"
        model.graph.node.add(op_type="Add", input=inputs, output=[f"layer_{index}"])
    return model


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def row(name: str, make: Callable[[int, int], Any], count: int, weight_bytes: int, folder: Path) -> None:
    source, out = folder / "in", folder / "out"
    message = make(count, weight_bytes)
    source.write_bytes(message.SerializeToString())
    kind = type(message)
    del message
    peaks = []

    def run(job: str) -> None:
        words = sys.executable, "-S", "-c", MEASURE, WHYNAN, job, source, "-o", out
        peaks.append(int(subprocess.run(words, capture_output=True, check=True).stdout.split()[-1]))
        os.remove(out)

    sides = {
        "instrument": lambda: run("instrument"),
        "strip": lambda: run("strip"),
        "protobuf": lambda: out.write_bytes(kind.FromString(source.read_bytes()).SerializeToString()),
    }
    rounds = [[timed(side) for side in sides.values()] for _ in range(ROUNDS)]
    ours, stripped, peer = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(
        f"| {name} | {count:,} | {weight_bytes >> 20} MB | {ours:.2f} s, {ours / peer:.1f}× "
        f"| {stripped:.2f} s, {stripped / peer:.1f}× | {peer:.2f} s | {max(peaks) >> 10} MB |",
        flush=True,
    )


def main() -> None:
    print("| Format | Nodes | Weights | `instrument` | `strip` | protobuf | Peak memory |")
    with tempfile.TemporaryDirectory() as folder:
        for name, make in {"GraphDef": tf_chain, "ONNX": onnx_chain}.items():
            for count, weight_bytes in (100_000, 4), (1_000_000, 4), (1_000, 1 << 30):
                row(name, make, count, weight_bytes, Path(folder))


if __name__ == "__main__":
    main()
