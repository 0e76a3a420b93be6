"""Input past a stated limit is refused quickly, and in 1 GB. test_bad_weight_files.py has more."""

import io
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import grpc
import pytest
from harness import CAPPED, command, reporting
from serve_harness import send_events, serving, tensor_event
from wire import field, frame, masked_crc, varint

PAST_TENSORS = 500_001


def cases(table):
    """Each row has a function that makes the input, since some are large."""
    return pytest.mark.parametrize(("cause", "make"), table.values(), ids=table)


def safetensors(header):
    return struct.pack("<Q", len(header)) + header


def numbered(pattern, count):
    return b",".join(pattern % number for number in range(count))


def zipped(name, content, claimed_size=None):
    """With a `claimed_size`, the member is left as large as if it inflated to that."""
    level = 0 if claimed_size else 1
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=level) as archive:
        archive.writestr(name, content)
        archive.getinfo(name).file_size = claimed_size or len(content)
    return buffer.getvalue()


def pickled(*code):
    return zipped("a/data.pkl", b"".join([b"\x80\4", *code, b"."]))


def many_members():
    entry = b"PK\1\2" + bytes(24) + struct.pack("<H", 6) + bytes(16)
    directory = b"".join(entry + b"%06d" % number for number in range(PAST_TENSORS))
    end = struct.pack("<4sQ12x4Q", b"PK\6\6", 44, PAST_TENSORS, PAST_TENSORS, len(directory), 4)
    locator = struct.pack("<4sIQI", b"PK\6\7", 0, 4 + len(directory), 1)
    return b"PK\3\4" + directory + end + locator + b"PK\5\6" + bytes(4) + b"\xff" * 12 + bytes(2)


def huge_fortran_array():
    header = b"{'descr': '<f4', 'fortran_order': True, 'shape': (65536, 65537)}"
    start = b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header
    return zipped("w.npy", start + bytes(17 << 20), len(start) + 4 * 65536 * 65537)


def tf_index(rows):
    def block(content):
        stored = content + struct.pack("<IIB", 0, 1, 0)
        return stored + masked_crc(stored)

    handle = varint(0) + varint(len(rows) + 8)
    data, index = block(rows), block(bytes([0, 0, len(handle)]) + handle)
    footer = bytes(2) + varint(len(data)) + varint(len(index) - 5)
    return data + index + footer.ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")


def growing_keys():
    """Each row repeats the key before it, and adds a letter."""
    return tf_index(b"".join(varint(shared) + b"\1\0a" for shared in range(12_000)))


def onnx_model(graph, *functions):
    return field(1, 8) + field(7, graph) + field(8, field(2, 17)) + b"".join(functions)


def nested(graph, levels):
    for _ in range(levels):
        graph = field(1, field(4, b"If"), field(5, field(1, b"then_branch"), field(6, graph)))
    return graph


def shape(*extents):
    return field(2, *(field(2, field(1, extent)) for extent in extents))


def saved_model(nodes, ops=b""):
    return field(1, 1) + field(2, field(1, field(2, ops)), field(2, nodes))


def attribute(name, value):
    return field(5, field(1, name), field(2, value))


def constant_of_many_axes():
    tensor = field(1, 1) + field(2, field(2) * 70_000_000)
    return saved_model(field(1, field(1, b"w"), field(2, b"Const"), attribute(b"value", field(8, tensor))))


WEIGHTS = {
    "tensors.safetensors": (
        "500000 tensors",
        lambda: safetensors(b"{%b}" % numbered(b'"%d":0', PAST_TENSORS)),
    ),
    "tensors.safetensors.index.json": (
        "500000 tensors",
        lambda: b'{"weight_map":{%b}}' % numbered(b'"%d":"a"', PAST_TENSORS),
    ),
    "long.safetensors.index.json": ("100000000 bytes", lambda: b"{}".ljust(100_000_001)),
    "members.npz": ("500000 tensors", many_members),
    "fortran.npz": ("16 GiB", huge_fortran_array),
    "values.pt": ("16000000 values", lambda: pickled(b"N" * 16_000_001)),
    "objects.pt": ("4000000 objects", lambda: pickled(b"]" * 4_000_001)),
    "everything.pt": ("16000000 values", lambda: pickled(b"N\x85\x94" * 3_999_999, b"N\x94" * 8_000_003)),
    "inflated.pt": ("256 MiB", lambda: zipped("a/data.pkl", bytes(1 << 20), (256 << 20) + 1)),
    "keys.index": ("64 MiB of keys", growing_keys),
    "saved_model.pb": ("64 axes", constant_of_many_axes),
    "axes.onnx": ("64 axes", lambda: onnx_model(field(5, field(1, b"\1" * 70_000_000), field(2, 1)))),
    "tensors.onnx": ("500000 tensors", lambda: onnx_model(field(5, field(1, 0), field(2, 1)) * PAST_TENSORS)),
    "nested.onnx": ("limit of 64", lambda: onnx_model(nested(b"", 1000))),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_weight_files(name):
    cause, make = WEIGHTS[name]
    Path(name).write_bytes(make())
    outcome = command("scan", name, under=CAPPED)
    Path(name).unlink()
    assert outcome.status == 2 and cause in " ".join((outcome.stdout + outcome.stderr).split()), outcome


def padded(count):
    """A float32 tensor that lists only its first two values."""
    return field(7, field(1, 1), shape(count), field(5, bytes(8)))


def execution(*outputs):
    return "execution", field(9, field(1, b"Log"), *outputs)


def graph_op(inputs):
    return "graphs", field(7, field(2, b"a"), *(field(6, name) for name in inputs))


RECORDS = {
    "axes": ("254 axes", lambda: execution(field(7, field(1, 1), shape(*[1] * 255)))),
    "elements": ("absurd shape", lambda: execution(field(7, field(1, 1), shape(2**48 + 1)))),
    "padding": ("256 MB", lambda: execution(padded(2**26 + 3))),
    "padding of all": ("256 MB", lambda: execution(padded(2**25) * 100)),
    "padded strings": ("256 MB", lambda: execution(field(7, field(1, 7), shape(2**40), field(8, b"a")))),
    "outputs": ("million outputs", lambda: execution(field(7) * (2**20 + 1))),
    "slot": ("absurd output slot", lambda: graph_op([b"x:65536"])),
    "slots of all": ("1048576 outputs", lambda: graph_op(b"%d:65535" % node for node in range(1000))),
}


@cases(RECORDS)
def test_dumps(cause, make):
    Path("dump").mkdir()
    for suffix in "metadata", "source_files", "stack_frames", "graphs", "execution", "graph_execution_traces":
        Path(f"dump/tfdbg_events.{suffix}").touch()
    suffix, record = make()
    Path(f"dump/tfdbg_events.{suffix}").write_bytes(frame(record))
    outcome = reporting("explain", "dump", under=CAPPED)
    assert outcome.status == 2 and outcome.report, outcome
    assert any(cause in gap["what"] for gap in outcome.report["unwatched"]), outcome


def splits(nodes, count, results=1):
    """Nodes whose op has some lists of outputs, each `count` long."""
    op = field(1, field(1, b"Split"), field(3, field(1, b"out"), field(3, 1), field(5, b"N")) * results)
    node = field(2, b"Split") + attribute(b"N", field(3, count))
    return saved_model(b"".join(field(1, field(1, b"n%d" % at), node) for at in range(nodes)), op)


def call(number, inputs=()):
    return field(2, b"y") + field(4, b"f%d" % number) + b"".join(field(1, name) for name in inputs)


def function(number, *nodes, inputs=()):
    names = b"".join(field(4, name) for name in inputs)
    return field(
        25, field(1, b"f%d" % number), field(9, field(2, 17)), names, *(field(7, node) for node in nodes)
    )


def doubling_calls():
    last = function(40, field(2, b"c") + field(4, b"Constant"))
    return onnx_model(
        field(1, call(0)), *(function(at, call(at + 1), call(at + 1)) for at in range(40)), last
    )


def doubling_types():
    """Each function calls the next with its own arguments, and with one of them made a bool."""
    names = [b"x%d" % at for at in range(40)]
    test = field(2, b"b") + field(4, b"IsNaN")
    functions = (
        function(
            at, test, call(at + 1, names), call(at + 1, [*names[:at], b"b", *names[at + 1 :]]), inputs=names
        )
        for at in range(40)
    )
    return onnx_model(field(1, call(0)), *functions)


def deepening_calls():
    """Each function calls the one before from deep in subgraphs, and the graph calls them in turn."""
    branches = (field(4, b"If") + field(5, field(6, nested(field(1, call(at)), 60))) for at in range(250))
    calls = b"".join(field(1, call(at)) for at in range(1, 250))
    return onnx_model(calls, *(function(at, branch) for at, branch in enumerate(branches, 1)))


MODELS = {
    "outputs": ("65536", lambda: splits(1, 2**40)),
    "outputs in many lists": ("65536", lambda: splits(1, 2**16, 1000)),
    "outputs of all": ("1048576", lambda: splits(1000, 2**16)),
    "calls": ("64 MiB of names", doubling_calls),
    "subgraphs": ("64 deep", lambda: onnx_model(nested(b"", 1000))),
}


@cases(MODELS)
def test_models(cause, make):
    Path("model").write_bytes(make())
    outcome = command("instrument", "model", "-o", "out", under=CAPPED)
    assert outcome.status == 2 and cause in outcome.stderr and not Path("out").exists(), outcome


PROGRAMS = {
    "calls": ("too often", doubling_calls),
    "types": ("too often", doubling_types),
    "depth": ("too deeply", deepening_calls),
    "recursion": ("too deeply", lambda: onnx_model(field(1, call(0)), function(0, call(0)))),
}


@cases(PROGRAMS)
def test_the_functions_of_a_watched_onnx_model(cause, make):
    code = "import sys, whynan._core; whynan._core.Program(sys.stdin.buffer.read())"
    done = subprocess.run([*CAPPED, sys.executable, "-c", code], input=make(), capture_output=True)
    assert done.returncode == 1 and cause in done.stderr.decode(), done


SETTINGS = {
    "file": ("1 MiB", lambda: "#\n" * 2**20),
    "value": ("64 KiB", lambda: f'modules = "{"a" * 70_000}"'),
    "arrays": ("nested", lambda: "steps = " + "[" * 500_000),
    "keys": ("nested", lambda: "a." * 500_000 + "a = 1"),
}


@cases(SETTINGS)
def test_settings(cause, make):
    Path("pyproject.toml").write_text("[tool.whynan]\n" + make())
    outcome = command("run", "--", "true", under=CAPPED)
    assert outcome.status == 2 and cause in outcome.stderr, outcome


@pytest.mark.parametrize(
    ("cause", "event"),
    [
        ("larger than max", lambda: field(4, bytes(65 << 20))),
        ("2 GB or more", lambda: tensor_event(tensor=field(1, 1) + shape(2**29) + field(5, bytes(4)))),
    ],
    ids=["message", "tensor"],
)
def test_the_server(cause, event):
    # Each thread of gRPC reserves much address space that it never uses.
    with serving(under=["prlimit", f"--data={10**9}"]) as server, pytest.raises(grpc.RpcError, match=cause):
        send_events(server.url, event())
