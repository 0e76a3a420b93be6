"""Prints how whynan's debug ops and its reading of a dump compare with TensorFlow's, on one thread."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from health import BYTES, Work, race
from tensorflow.python.debug.lib.debug_events_reader import DebugDataReader

from whynan import summary, tfdbg

WHYNAN = Path(sys.executable).with_name("whynan")
MODES = {2: "CURT_HEALTH", 3: "CONCISE_HEALTH", 4: "FULL_HEALTH", 5: "SHAPE", 8: "REDUCE_INF_NAN_THREE_SLOTS"}
ROUNDS = 5


def pairs(scratch: Path) -> Iterator[tuple[str, float, Work, Work]]:
    x = np.random.default_rng(0).standard_normal(BYTES // 4, np.float32)
    tensor, ops = tf.constant(x), tf.raw_ops
    named = {"input": tensor, "tensor_name": "x:0"}
    yield (
        "DebugNumericSummary",
        25,
        partial(tfdbg.numeric_summary, x, threads=1),
        partial(ops.DebugNumericSummary, **named),
    )
    bounds = {"lower_bound": -1.0, "upper_bound": 1.0}
    yield (
        "DebugNumericSummary, with bounds",
        1,
        partial(tfdbg.numeric_summary, x, threads=1, **bounds),
        partial(ops.DebugNumericSummary, **named, **bounds),
    )
    yield "DebugNanCount", 1, partial(tfdbg.nan_count, x, threads=1), partial(ops.DebugNanCount, **named)
    for mode, name in MODES.items():
        theirs = partial(ops.DebugNumericSummaryV2, input=tensor, tensor_debug_mode=mode)
        yield (
            f"DebugNumericSummaryV2, {name}",
            20 if mode == 4 else 1,
            partial(tfdbg.numeric_summary_v2, x, mode, threads=1),
            theirs,
        )
    yield (
        "HistogramSummary",
        20,
        partial(summary.histogram, "x", x),
        partial(ops.HistogramSummary, tag="x", values=tensor),
    )

    urls = [f"file://{scratch / 'v1'}"]
    yield (
        "DebugIdentity, to a file",
        1,
        partial(tfdbg.identity, x, "x:0", urls),
        partial(ops.DebugIdentity, **named, debug_urls=urls),
    )
    shutil.rmtree(scratch / "v1")
    trace: Any = {"op_name": "x", "tensor_debug_mode": 7, "circular_buffer_size": -1}
    yield (
        "DebugIdentityV2, FULL_TENSOR",
        1,
        partial(tfdbg.identity_v2, x, debug_urls=[f"file://{scratch / 'ours'}"], **trace),
        partial(ops.DebugIdentityV2, input=tensor, debug_urls=[f"file://{scratch / 'theirs'}"], **trace),
    )
    specs = ["DebugIdentity;file://unused;0"]
    yield "Copy", 1, partial(tfdbg.copy, x, "x:0", specs), partial(ops.Copy, **named, debug_ops_spec=specs)

    tags = np.array([f"layer{index}/loss".encode() for index in range(1000)], object)
    yield (
        "ScalarSummary, 1,000 values",
        1,
        partial(summary.scalar, tags, x[:1000]),
        partial(ops.ScalarSummary, tags=tf.constant(tags), values=tensor[:1000]),
    )
    parts = [summary.histogram(tag, x[:1000]) for tag in tags]
    yield (
        "MergeSummary, 1,000 histograms",
        1,
        partial(summary.merge, parts),
        partial(ops.MergeSummary, inputs=[tf.constant(parts)]),
    )


def row(work: str, target: float, ours: list[float], theirs: list[float]) -> str:
    ratio = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
    times = " | ".join(f"{statistics.median(side) * 1e3:.5g}" for side in (ours, theirs))
    return f"| {work} | {times} | {ratio:.1f}× | ≥ {target}× | {'met' if ratio >= target else 'missed'} |"


def record_step(folder: Path, mode: str, eager: bool) -> None:
    """One step of masked attention, so that lineage has infinities to follow."""
    width = 256 if mode == "FULL_TENSOR" else 8
    weights = [tf.Variable(tf.random.normal((width, width), seed=seed) / width) for seed in range(4)]
    mask = np.triu(np.full((width, width), -np.inf, "f"), 1)
    writer = tf.debugging.experimental.enable_dump_debug_info(str(folder), mode, circular_buffer_size=-1)

    def step(x: Any) -> Any:
        with tf.GradientTape() as tape:
            for weight in weights:
                x = tf.tanh(tf.nn.softmax(x @ weight + mask) @ x)
            loss = tf.reduce_mean(x**2)
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.01 * gradient)
        return loss

    (step if eager else tf.function(step))(tf.ones((width, width)))
    writer.FlushNonExecutionFiles()
    writer.FlushExecutionFiles()
    tf.debugging.experimental.disable_dump_debug_info()


def write_long_dump(scratch: Path, size: int, mode: str, eager: bool) -> Path:
    """Repeats that step's records, with new tensor ids."""
    record_step(scratch / "step", mode, eager)
    [dump] = tfdbg.read_v2(scratch / "step")
    step_size = sum(file.stat().st_size for file in (scratch / "step").glob("*execution*"))
    with tfdbg.V2Writer(scratch / "long") as writer:
        definitions: Any = dump.source_files, dump.stack_frames, dump.devices, dump.graphs, dump.graph_ops
        for record in itertools.chain(*definitions):
            writer.add(record)
        for step in range(size // step_size):
            for trace in dump.traces:
                writer.add(trace)
            for run in dump.executions:
                inputs, outputs = (
                    [tensor + 1000 * step for tensor in ids]
                    for ids in (run.input_tensor_ids, run.output_tensor_ids)
                )
                writer.add(replace(run, input_tensor_ids=inputs, output_tensor_ids=outputs))
    return scratch / "long"


def explain(dump: Path) -> tuple[float, dict[str, Any], float]:
    """The time, the report, and the peak resident megabytes."""
    report = dump.with_name("report.json")
    start = time.perf_counter()
    process = subprocess.Popen([WHYNAN, "explain", dump, "--json", report], stdout=subprocess.DEVNULL)
    peak = 0.0
    while (
        process.poll() is None
    ):  # getrusage would count the pages of this process, which the child had at first
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak = next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), peak)
        time.sleep(0.005)
    return time.perf_counter() - start, json.loads(report.read_text()), peak


def read_dump(scratch: Path, size: int, mode: str, eager: bool) -> None:
    dump = write_long_dump(scratch, size, mode, eager)
    os.sync()
    ours, report, peak = explain(dump)
    start = time.perf_counter()
    with DebugDataReader(str(dump)) as reader:
        reader.update()
        theirs = time.perf_counter() - start
        assert report["verdict"] == "healthy" and report["ops"] >= reader.num_graph_execution_traces()
    kind = f"{size / 1e9:g} GB of {mode}, {'eager' if eager else 'graph'}"
    print(row(f"`explain`, {kind}: {report['ops']:,} tensors, {peak:.0f} MB at most", 20, [ours], [theirs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dump-bytes", type=int, default=10**9)
    options = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    print(f"| Against TensorFlow {tf.__version__} | ms | TensorFlow's ms | Ratio | Target | Result |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for work, target, *sides in pairs(Path(scratch)):
            print(row(work, target, *race(sides, ROUNDS)), flush=True)
    for mode, eager in ("FULL_HEALTH", False), ("FULL_HEALTH", True), ("FULL_TENSOR", False):
        with tempfile.TemporaryDirectory() as scratch:
            read_dump(Path(scratch), options.dump_bytes, mode, eager)


if __name__ == "__main__":
    main()
