"""whynan reads what TensorFlow wrote, and TensorFlow reads what whynan writes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import REFERENCE, reporting

from whynan import summary, tfdbg

pytestmark = pytest.mark.xdist_group("tensorflow")


def expected_in(folder):
    return json.loads((REFERENCE / folder / "expected.json").read_text())


def assert_same(found, stored):
    if stored.get("inconvertible"):
        assert isinstance(found, tfdbg.Uninitialized)
        return
    assert list(found.shape) == stored["shape"]
    if "values_hex" in stored:
        assert [item.hex() for item in found.flat] == stored["values_hex"]
    else:
        values = np.array([float(value) for value in stored["values"]], stored["dtype"])
        np.testing.assert_array_equal(found.ravel(), values, strict=True)


@pytest.mark.parametrize("folder", ["dump_v1", "dump_v1_two_devices"])
def test_reading_v1(folder):
    dump, expected = tfdbg.read_v1(REFERENCE / folder), expected_in(folder)
    assert [vars(run) for run in dump.runs] == [expected["core_metadata"]] and not dump.problems
    assert sorted(device for device, _ in dump.graphs) == sorted(expected["devices"])
    for found, stored in zip(dump.tensors, expected["data"], strict=True):
        assert all(value == stored[name] for name, value in vars(found).items() if name != "value")
        assert_same(found.value, stored["tensor"])


@pytest.mark.parametrize("folder", sorted(path.name for path in REFERENCE.glob("dump_v2*")))
def test_reading_v2(folder):
    [found], expected = tfdbg.read_v2(REFERENCE / folder), expected_in(folder)
    assert (found.run_id, found.problems) == (expected["tfdbg_run_id"], [])
    assert [(file.path, len(file.lines)) for file in found.source_files] == [
        (file["path"], file["num_lines"]) for file in expected["source_files"]
    ]
    assert (len(found.stack_frames), len(found.graph_ops)) == (
        expected["record_counts"]["stack_frames"],
        expected["num_graph_ops"],
    )
    assert {str(device.id): device.name for device in found.devices} == expected["devices"]
    for execution, stored in zip(found.executions, expected["executions"], strict=True):
        assert (execution.op_type, execution.graph_id) == (stored["op_type"], stored["graph_id"])
        for value, tensor in zip(
            execution.values, stored.get("tensors") or stored["debug_tensor_values"] or [], strict=True
        ):
            assert_same(value, tensor if "tensors" in stored else vector(tensor))
    for trace, stored in zip(found.traces, expected["graph_execution_traces"], strict=True):
        assert (trace.op_name, trace.output_slot) == (stored["op_name"], stored["output_slot"])
        if stored.get("tensor") or stored["debug_tensor_value"]:
            assert_same(trace.value, stored.get("tensor") or vector(stored["debug_tensor_value"]))


def vector(values):
    return {"dtype": "float64", "shape": [len(values)], "values": values}


def test_reading_event_files():
    expected = expected_in("events")["events"]
    files = dict.fromkeys(event["file"] for event in expected)
    events = [event for file in files for event in summary.read_events(REFERENCE / "events" / file).events]
    for event, stored in zip(events, expected, strict=True):
        assert (event.wall_time, event.step, event.file_version) == (
            stored["wall_time"],
            stored["step"],
            stored.get("file_version", ""),
        )
        assert bool(event.graph_def) == (stored["what"] == "graph_def")
        for value, wanted in zip(event.values, stored.get("values", []), strict=True):
            assert (value.tag, value.plugin) == (wanted["tag"], wanted["plugin"])
            assert str(value.simple_value) == str(wanted.get("simple_value"))
            assert (value.histogram and vars(value.histogram)) == wanted.get("histo")
            if "tensor" in wanted:
                assert_same(value.tensor, wanted["tensor"])


def test_a_torn_event_file_keeps_what_came_before():
    writer = summary.EventWriter("logs")
    for step in range(3):
        writer.add_summary(summary.scalar("loss", step), step)
    size = writer.path.stat().st_size
    writer.path.write_bytes(writer.path.read_bytes()[:-1])
    found = summary.read_events(writer.path)
    assert [event.step for event in found.events] == [0, 0, 1]
    assert found.problems == [f"{writer.path} from byte {size - 42}: the last record is torn"]
    shutil.rmtree("logs")
    with pytest.raises(OSError, match="cannot be written"):
        writer.add_summary(b"")


@pytest.mark.parametrize("folder", ["dump_v1", "dump_v1_two_devices"])
def test_tensorflow_reads_a_rewritten_v1_dump(folder):
    from tensorflow.python.debug.lib import debug_data

    dump = tfdbg.read_v1(REFERENCE / folder)
    tfdbg.dump_core_metadata("dump", dump.runs[0])
    for device, graph_def in dump.graphs:
        stem = tfdbg.dump_graph("dump", graph_def, device).name.rpartition("_")[0]
        assert list((REFERENCE / folder).rglob(f"{stem}_*"))  # the same hash
    for tensor in dump.tensors:
        if tensor.debug_op == "DebugIdentity":
            for op in [
                tfdbg.identity,
                *[tfdbg.numeric_summary] * (getattr(tensor.value, "dtype", "") != "O"),
            ]:
                name = f"{tensor.node_name}:{tensor.output_slot}"
                op(tensor.value, tensor_name=name, debug_urls=["file://dump"], device_name=tensor.device)

    ours, theirs = (
        debug_data.DebugDumpDir(str(root), validate=False) for root in (Path("dump"), REFERENCE / folder)
    )
    assert (ours.core_metadata, sorted(ours.nodes())) == (theirs.core_metadata, sorted(theirs.nodes()))
    for datum in theirs.dumped_tensor_data:
        key = datum.node_name, datum.output_slot, datum.debug_op, datum.device_name
        if datum.debug_op == "DebugNanCount":
            continue
        for found, wanted in zip(ours.get_tensors(*key), theirs.get_tensors(*key), strict=True):
            if isinstance(wanted, debug_data.InconvertibleTensorProto):
                assert not found.initialized
            elif datum.debug_op == "DebugIdentity":
                np.testing.assert_array_equal(found, wanted, strict=True)
            else:
                np.testing.assert_allclose(found, wanted, rtol=1e-8)


def test_a_tensor_travels_as_tensorflow_sends_it():
    from tensorflow.core.util.event_pb2 import Event

    tfdbg.identity(np.float32([np.inf, np.nan, -np.inf]), "loop/quotient:0", ["file://dump"])
    theirs = next((REFERENCE / "dump_v1").rglob("quotient_0_DebugIdentity_1798216028839895"))
    ours = next(Path("dump").rglob("quotient*"))
    events = [Event.FromString(file.read_bytes()) for file in (ours, theirs)]
    assert ours.relative_to("dump").parent == theirs.relative_to(REFERENCE / "dump_v1").parent
    assert ours.name == f"quotient_0_DebugIdentity_{events[0].wall_time:.0f}"
    for event in events:
        event.summary.value[0].tensor.ClearField("tensor_content")  # the NaN has another sign
    assert events[0].summary == events[1].summary


@pytest.mark.parametrize("folder", sorted(path.name for path in REFERENCE.glob("dump_v2*")))
def test_tensorflow_reads_a_rewritten_v2_dump(folder):
    from tensorflow.python.debug.lib import debug_events_reader

    [dump] = tfdbg.read_v2(REFERENCE / folder)
    with tfdbg.V2Writer("dump", dump.run_id) as writer:
        for record in (
            dump.source_files
            + dump.stack_frames
            + dump.devices
            + dump.graphs
            + dump.graph_ops
            + dump.executions
        ):
            writer.add(record)
        for trace in dump.traces:
            tfdbg.identity_v2(
                trace.value,
                trace.graph_id,
                trace.op_name,
                trace.output_slot,
                trace.tensor_debug_mode,
                ["file://dump"],
            )

    def as_read(root):
        with debug_events_reader.DebugDataReader(str(root)) as reader:
            reader.update()
            records = [
                record.to_json()
                for record in reader.executions()
                + reader.graph_execution_traces()
                + reader.graph_op_digests()
            ]
            return (
                reader.tfdbg_run_id(),
                [
                    {key: value for key, value in record.items() if key not in ("wall_time", "host_name")}
                    for record in records
                ],
                [reader.read_execution_stack_trace(execution) for execution in reader.executions()],
                [
                    str(reader.graph_execution_trace_to_tensor_value(trace))
                    for trace in reader.graph_execution_traces()
                ],
            )

    assert as_read("dump") == as_read(REFERENCE / folder)


def test_identity_v2_keeps_a_circular_buffer():
    for value in range(5):
        tfdbg.identity_v2(np.int8(value), "graph", "op", 0, 7, ["file://dump"], circular_buffer_size=2)
    tfdbg.V2Writer("dump").close()
    assert [trace.value for trace in tfdbg.read_v2("dump")[0].traces] == [3, 4]


def test_large_and_strided_traces():
    values = [np.arange(1e6), np.arange(1e6).reshape(1000, -1).T, np.array([b"a\0", b""], object)]
    for value in values:
        tfdbg.identity_v2(value, "graph", "op", 0, 7, ["file://dump"], circular_buffer_size=0)
    tfdbg.V2Writer("dump").close()
    for trace, value in zip(tfdbg.read_v2("dump")[0].traces, values, strict=True):
        np.testing.assert_array_equal(trace.value, value, strict=True)


def test_mode_8_traces_are_explained():
    with tfdbg.V2Writer("dump") as writer:
        writer.add(tfdbg.Graph("g"))
        for op, inputs, value in (
            ("Const", [], 0.0),
            ("Log", ["Const:0"], -np.inf),
            ("Sqrt", ["Log:0"], np.nan),
        ):
            writer.add(tfdbg.GraphOp("g", op, op, inputs, [1]))
            writer.add(tfdbg.GraphTrace("g", op, 0, 8, tfdbg.numeric_summary_v2(value, 8)))
    assert reporting("explain", "dump").report["findings"][0]["name"] == "Log"


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int64", "uint8"])
def test_summaries_match_tensorflow_on_many_values(dtype):
    import tensorflow as tf

    random = np.random.default_rng(0)
    x = (
        (random.normal(size=100_003) * 10.0 ** random.integers(-3, 3, 100_003))
        .astype("f" if dtype[0] == "f" else "q")
        .astype(dtype)
    )
    for part in x[:65536], x:
        serialized = summary.histogram("h", part), tf.raw_ops.HistogramSummary(tag="h", values=part).numpy()
        ours, theirs = (tf.compat.v1.Summary.FromString(item).value[0].histo for item in serialized)
        assert (ours.bucket_limit, ours.bucket, ours.min, ours.max) == (
            theirs.bucket_limit,
            theirs.bucket,
            theirs.min,
            theirs.max,
        )
        assert (ours.sum, ours.sum_squares) == pytest.approx(
            (theirs.sum, theirs.sum_squares), rel=1e-10 * (part is x), abs=0
        )
    np.testing.assert_array_equal(
        tfdbg.numeric_summary_v2(tf.constant(x), 4),
        tf.raw_ops.DebugNumericSummaryV2(input=x, tensor_debug_mode=4),
    )


def test_tensorflows_own_objects_are_taken():
    import tensorflow as tf

    assert tfdbg.nan_count(tf.Variable([np.nan], dtype="bfloat16")) == [1]
    assert tfdbg.numeric_summary(tfdbg.Uninitialized(tf.int32, (2,)))[12] == 3
    writer = summary.EventWriter("logs")
    writer.add_summary(tf.raw_ops.ScalarSummary(tags="a", values=2.0), tf.Variable(5))
    event = summary.read_events(writer.path).events[1]
    assert (event.step, event.values[0].simple_value) == (5, 2)


def test_tensorflow_reads_our_event_file():
    import tensorflow as tf

    writer = summary.EventWriter("logs")
    merged = summary.merge(
        [summary.scalar(tf.constant(["a", "é"]), [1, 0]), summary.histogram("h", [1.0, 2.0])]
    )
    writer.add_summary(merged, step=7, wall_time=5.5)
    first, event = tf.compat.v1.train.summary_iterator(str(writer.path))
    assert (first.file_version, event.step, event.wall_time) == ("brain.Event:2", 7, 5.5)
    assert [(value.tag, value.simple_value, value.histo.sum) for value in event.summary.value] == [
        ("a", 1, 0),
        ("é", 0, 0),
        ("h", 0, 3),
    ]
