"""Writes each target's first inputs into FOLDER/TARGET/, from real files. input.h has their layout."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import runpy
import struct
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REFERENCE = ROOT / "tests" / "reference"
sys.path.insert(0, str(ROOT / "tests"))

from wire import field  # noqa: E402

Input = list[tuple[str, bytes]]
Seeds = Iterator[tuple[str, Input]]

COMMANDS = ["explain", "report", "diff", "export", "tables", "inspect"]
PROGRAMS = {
    "examples/train.py": "ops",
    "tests/zoo/torch_amp_filterbank.py": "ops",
    "tests/zoo/torch_half_tagger.py": "full",
    "tests/zoo/torch_linear_sgd.py": "full",
    "tests/zoo/torch_padded_attention.py": "ops",
    "tests/zoo/torch_policy_entropy.py": "ops",
}
TEXTS = {
    "spec": [
        "DebugNumericSummary(lower_bound=-1.2e3; mute_if_healthy=true)",
        "DebugIdentity(gated_grpc=true)",
    ],
    "key": ["dense/MatMul:0:DebugIdentity", "dense/*:1"],
    "slice": ["1, -3:, ::2", "..., 3:0:-1"],
    "command": [
        "pt x:0[1, -2:] -n 0 -a",
        "lt -f has_nan -n x.* --limit 3 --from 0",
        "li -d 2 -c #0",
        "ps a -b 3",
    ],
    "steps": ["7, 100-200, 1000-/50"],
    "max-trace-size": ["1.5G", "500MB"],
    "modules": ["encoder.*, layers.[0-3]"],
    "pyproject.toml": ['[tool.whynan]\nlevel = "full"\nsteps = [1, "5-9/2"]\nstop-on-fault = true\n'],
}
ONNX_MODEL = """
<ir_version: 8, opset_import: ["" : 17, "local" : 1]>
main (float[N] x, bool flip, int64 turns) => (float[N] y, int64[1] best) <float[2] bias = {1, 2}> {
    fill = ConstantOfShape <value = float[1] {1}> (turns)
    half = Cast <to = 10> (fill)
    two = Constant <value = float[2] {1, 2}> ()
    picked = If(flip) <
        then_branch = a () => (float[N] t) { t = local.Ratio <slope = 0.5> (x, bias) },
        else_branch = b () => (float[N] t) { t = Log(two) }>
    y, all = Loop(turns, , picked) <
        body = c (int64 i, bool go, float[N] v) => (bool go, float[N] w, float[N] w) {
        w = local.Ratio <slope = 0.1> (v, x)
    }>
    sum = Scan(x, all) <
        num_scan_inputs = 1, body = d (float[N] s, float[N] e) => (float[N] n) { n = Add(s, e) }>
    best = ArgMax(sum)
}
<domain: "local", opset_import: ["" : 17]>
Ratio <slope> (p, q) => (r) { d = Div(p, q)  r = LeakyRelu <alpha: float = @slope> (d) }
"""


def take_varint(data: bytes, at: int) -> tuple[int, int]:
    end = next(index for index in itertools.count(at) if data[index] < 128) + 1
    return sum((byte & 127) << 7 * index for index, byte in enumerate(data[at:end])), end


def fields_in(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Those that are length-delimited."""
    at = 0
    while at < len(message):
        label, at = take_varint(message, at)
        size, at = take_varint(message, at) if label & 7 in (0, 2) else ({1: 8, 5: 4}[label & 7], at)
        if label & 7 == 2:
            yield label >> 3, message[at : at + size]
        at += size if label & 7 else 0


def files_in(folder: Path) -> Input:
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != "expected.json")
    return [(str(path.relative_to(folder)), path.read_bytes()) for path in paths]


def as_records(files: Input) -> Input:
    records = []
    for name, data in files:
        while data:
            (size,) = struct.unpack_from("<Q", data)
            records.append((name, data[12 : 12 + size]))
            data = data[16 + size :]
    return records


def for_each_command(target: str, parts: Input) -> Seeds:
    return ((target, [(command, b""), *parts]) for command in COMMANDS)


def abridged_trace(folder: Path) -> Input:
    """One record to a block, and few of each kind, so that a mutation has a chance to meet any."""
    most = {5: 4, 6: 60, 7: 24}  # stacks, sites and events
    kinds: dict[tuple[int, str], list[bytes]] = {}
    for name, block in as_records([file for file in files_in(folder) if file[0].endswith(("nal", "ents"))]):
        for number, record in fields_in(block):
            kinds.setdefault((number, "p.journal" if "journal" in name else "p.000000.events"), []).append(
                record
            )
    return [
        (name, field(1, 1) + field(2, b"p") + field(number, record))
        for (number, name), records in kinds.items()
        for record in (records[-1:] if number == 11 else records[: most.get(number, 6)])
        if number > 2
    ]


def with_second_rank(trace: Input) -> Input:
    """Adds a launcher, and a rank that receives the first birth's value."""
    exchange = field(1, b"0/0") + field(2, 1)
    sender = field(4, field(5, 2)) + field(9, field(1, 1) + field(5, 16) + field(21, exchange))
    receiver = field(4, field(2, 1) + field(5, 2)) + field(8, field(1, 1) + field(5, 8) + field(17, exchange))
    return [
        *trace,
        ("p.journal", field(1, 1) + field(2, b"p") + sender),
        ("q.journal", field(1, 1) + field(2, b"q") + receiver + field(9, field(1, 1) + field(5, 2))),
        ("q.running", b"boot 1 2\n"),
        ("run.journal", field(1, 1) + field(3, field(1, b"train.py") + field(2, 0))),
    ]


def traces() -> Seeds:
    import whynan

    for index, (program, level) in enumerate(PROGRAMS.items()):
        with contextlib.suppress(Exception), whynan.watch(out=f"trace-{index}", level=level):
            runpy.run_path(str(ROOT / program))
        trace = abridged_trace(Path(f"trace-{index}"))
        yield from for_each_command("trace", with_second_rank(trace) if index % 2 else trace)
        yield "trace", [("diff", b""), *trace, *((f"other/{name}", record) for name, record in trace)]


def stored_traces() -> Seeds:
    """Whole, so that ranks and steps fit together."""
    for folder in sorted((ROOT / "tests" / "stored_traces").glob("*/*/trace")):
        files = [file for file in files_in(folder) if file[0].endswith((".journal", ".events"))]
        yield from for_each_command("trace", as_records(files))


def dumps() -> Seeds:
    for folder in sorted(REFERENCE.glob("dump_v2_*")):
        records = as_records(files_in(folder))
        # Source and stacks are half of a dump, and all alike.
        code = [record for record in records if record[0].endswith("stack_frames")][8:]
        code += [record for record in records if record[0].endswith("source_files")][3:]
        yield from for_each_command(
            "dumps", [("tfdbg_events" + Path(r[0]).suffix, r[1]) for r in records if r not in code]
        )
    for folder, debug_op in itertools.product(sorted(REFERENCE.glob("dump_v1*")), ("Identity", "Summary")):
        files = [file for file in files_in(folder) if debug_op in file[0] or "_Debug" not in file[0]]
        files.sort(key=lambda file: file[0].rpartition("_")[2])
        for part in files[:40], files[:3] + files[-16:]:
            yield from for_each_command("dumps", part)
            yield "grpc", list(stream_of(part))


def small_v1_dumps() -> Seeds:
    """TensorFlow's own graphs are large, and so slow to run."""
    import numpy as np

    from whynan import tfdbg

    ops = {
        "x": ["Placeholder"],
        "y": ["Log", "x"],
        "gradients/y_grad/z": ["Mul", "x", "y:0"],
        "top": ["ArgMax", "y"],
    }
    graph = b"".join(
        field(
            1, field(1, node.encode()), field(2, op.encode()), *(field(3, name.encode()) for name in inputs)
        )
        for node, (op, *inputs) in ops.items()
    )
    run = (
        "_tfdbg_core_metadata_sessionrun0_1",
        field(6, field(2, b'{"global_step":1,"output_names":["y:0"]}')),
    )
    for debug_op in tfdbg.identity, tfdbg.numeric_summary, tfdbg.nan_count:
        folder = Path(debug_op.__name__).absolute()
        for node, values in zip(ops, ([-1, 0], [np.nan, -np.inf], [np.nan, np.nan]), strict=False):
            debug_op(np.float32(values), tensor_name=f"{node}:0", debug_urls=[f"file://{folder}"])
        tensors = sorted(files_in(folder), key=lambda file: file[0].rpartition("_")[2])
        dump = [(f"{Path(tensors[0][0]).parts[0]}/_tfdbg_graph_hash7_0", field(4, graph)), run, *tensors]
        yield from for_each_command("dumps", dump)
        yield "grpc", list(stream_of(dump))


def in_two_chunks(event: bytes, index: int) -> bytes:
    """One half of a tensor's event."""
    value = dict(fields_in(dict(fields_in(dict(fields_in(event))[5]))[1]))
    content = dict(fields_in(value[8])).get(4, b"")
    half = len(content) // 2
    tensor = value[8] + field(4, content[half:] if index else content[:half])  # the last such field counts
    place = field(1, field(2, b'{"device":"cpu","numChunks":2,"chunkIndex":%d}' % index))
    return field(5, field(1, field(7, value[7]), field(8, tensor), field(9, place)))


def stream_of(dump: Input) -> Iterator[tuple[str, bytes]]:
    frame = field(2, 1) + field(6, 1) + field(7, 1)
    op_log = field(1, field(1, b"root") + field(4, field(1, frame))) + field(
        2, field(1, 1) + field(2, b"a.py")
    )
    yield "sources", field(1, field(2, b"a.py") + field(5, b"root = tf.sqrt(x)"))
    yield "traceback", field(5, op_log)
    for name, event in dump:
        if "_graph_" in name:
            graph = dict(fields_in(event))[4]
            yield "event", field(4, b"7,cpu,1|0|2|" + graph[:10])
            yield "event", field(4, b"7,cpu,1|1|2|" + graph[10:])
        elif "_DebugIdentity_" in name and len(event) < 200:
            yield from (("event", in_two_chunks(event, index)) for index in range(2))
        else:
            yield "event", event
    yield "end", b""
    yield "reply", field(1, field(1, 2) + field(2, b"root") + field(4, b"DebugIdentity"))


def events() -> Seeds:
    for name, data in files_in(REFERENCE / "events"):
        yield "events", [("unframed", data[:200])]
        yield from (("events", [("event", record)]) for _, record in as_records([(name, data)]))
    for folder in sorted(REFERENCE.glob("dump_v2_*")):
        last_of_each_file = dict(as_records(files_in(folder)))
        yield from (("events", [("record", record)]) for record in last_of_each_file.values())
    summary = min(REFERENCE.glob("dump_v1*/**/*_DebugNumericSummary_*"))
    yield "events", [("event", summary.read_bytes())]


def graphs() -> Seeds:
    import onnx.parser
    import tensorflow as tf
    from tensorflow.python.framework import meta_graph

    for path in sorted((REFERENCE / "graphs").glob("*.pb")):
        model = path.read_bytes()
        if len(model) < 8000:
            ops = meta_graph.stripped_op_list_for_graph(tf.compat.v1.GraphDef.FromString(model))
            kind = "partition" if "partition" in path.name else "graph_def"
            yield "tf_graph", [(kind, model), ("ops", ops.SerializeToString())]
    saved_model = REFERENCE / "graphs" / "saved_model"
    yield "tf_graph", [("saved_model", (saved_model / "saved_model.pb").read_bytes())]
    yield "tf_checkpoint", files_in(saved_model)
    nested = onnx.parser.parse_model(ONNX_MODEL).SerializeToString()
    yield "onnx", [("a.onnx", nested)]


def texts() -> Seeds:
    for kind, examples in TEXTS.items():
        yield from (("text", [(kind, example.encode())]) for example in examples)
    watch = field(1, b"x") + field(2, 1) + field(3, TEXTS["spec"][0].encode()) + field(4, b"file://dump")
    yield "text", [("watches", field(4, watch))]


def members_of(archive: Path) -> Input:
    with zipfile.ZipFile(archive) as opened:
        return [(name, opened.read(name)) for name in opened.namelist()]


def rows_of(index: bytes) -> Input:
    """Of a checkpoint's first block, which ends in a list that starts with four zeros."""
    rows, key, at = [], b"", 0
    while index[at : at + 4] != bytes(4):
        shared, added, size = index[at : at + 3]
        key = key[:shared] + index[at + 3 : at + 3 + added]
        at += 3 + added + size
        rows.append(("=" + key.decode("latin-1"), index[at - size : at]))
    return rows


def weights() -> Seeds:
    import gguf
    import numpy as np
    import weight_files

    targets = {"safetensors": "safetensors", "npz": "numpy", "gguf": "gguf", "onnx": "onnx"}
    for form, (*_, types) in weight_files.FORMATS.items():
        for first in range(0, len(types), 3):
            arrays = {
                name: weight_files.typed([[0, 1, 2], [3, 4, 5]], name) for name in types[first : first + 3]
            }
            path = weight_files.write(form, arrays, f"{form}-{first}")
            files = files_in(path.parent)
            if form == "tensorflow":
                yield "tf_checkpoint", files
                yield "tf_checkpoint", [files[0], *rows_of(path.read_bytes())]
            elif not form.startswith("torch"):
                yield targets[form.partition("-")[0]], files
            if zipfile.is_zipfile(path):
                members = members_of(path)
                yield ("torch", members) if form.startswith("torch") else ("numpy", members[:1])
    for kind in gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_K:
        blocks = np.ones((2, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        weight_files.write_gguf({"w": blocks}, "quantised.gguf", {"w": kind})
        yield "gguf", [("a.gguf", Path("quantised.gguf").read_bytes())]


def rarer_weights() -> Seeds:
    import numpy as np
    import tensorflow as tf
    import torch

    grid = torch.arange(6.0).reshape(2, 3)
    values = (
        torch.nn.Linear(2, 2),
        [grid.t(), grid[1:].expand(2, 3), grid.to_sparse()],
        {1: (np.ones(2), {2.5})},
    )
    for value, protocol in itertools.product(values, (2, 5)):
        torch.save(value, "a.pt", pickle_protocol=protocol)
        yield "torch", members_of(Path("a.pt"))
    slices = ["4 2 0,2:-", "4 2 2,2:-"]
    tf.raw_ops.SaveV2(
        prefix="sliced/a", tensor_names=["w"] * 2, shape_and_slices=slices, tensors=[tf.eye(2)] * 2
    )
    data, (_, index) = files_in(Path("sliced"))
    yield "tf_checkpoint", [data, *rows_of(index)]


def job_outputs() -> Seeds:
    import torch

    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    files: Input = []
    for step in 5, 10, 15:
        model(torch.full((2,), 1.0 if step < 15 else torch.nan)).sum().backward()
        optimizer.step()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "a.pt")
        files.append((f"checkpoint-{step}/a.pt", Path("a.pt").read_bytes()))
    losses = [2.0] * 12 + [30.0, float("nan")]
    history = [{"step": step, "loss": loss, "grad_norm": loss} for step, loss in enumerate(losses)]
    state = ("trainer_state.json", json.dumps({"log_history": history}).encode())
    scalars = [field(1, field(1, b"loss"), b"\x15" + struct.pack("<f", loss)) for loss in losses]
    logged = [("tfevents", field(2, step) + field(5, scalar)) for step, scalar in enumerate(scalars)]
    for parts in [state], logged, [*files, state]:
        yield "job_output", parts


def write_seeds(folder: Path, seeds: Iterable[tuple[str, Input]]) -> None:
    for number, (target, parts) in enumerate(seeds):
        (folder / target).mkdir(parents=True, exist_ok=True)
        joined = b"".join(name.encode("latin-1") + b"\n" + data + b"\n--8<--\n" for name, data in parts)
        (folder / target / str(number)).write_bytes(joined)


if __name__ == "__main__":
    out = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        makers = traces, stored_traces, dumps, small_v1_dumps, events, graphs, texts, weights, rarer_weights
        write_seeds(out, (seed for make in (*makers, job_outputs) for seed in make()))
