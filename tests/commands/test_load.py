"""`whynan.load`, against what TensorFlow's own readers say."""

import json
import math
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import REFERENCE, TESTS, command

import whynan
from whynan import tfdbg

MODES = "NO_TENSOR", "CURT_HEALTH", "CONCISE_HEALTH", "FULL_HEALTH", "SHAPE", "FULL_TENSOR"
pytestmark = pytest.mark.xdist_group("load")


def reference(name):
    return whynan.load(REFERENCE / name), json.loads((REFERENCE / name / "expected.json").read_text())


def assert_same(array, expected):
    if expected.get("inconvertible"):
        assert isinstance(array, tfdbg.Uninitialized)
    elif "values_hex" in expected:
        assert [item.hex() for item in array.ravel()] == expected["values_hex"]
    else:
        values = [float(value) for value in expected["values"]]
        wanted = np.array(values, expected["dtype"]).reshape(expected["shape"])
        np.testing.assert_array_equal(array, wanted, strict=True)


def names(links):
    return [link.node + (f":{link.slot}" if link.slot else "") for link in links]


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sessions")
    subprocess.run([sys.executable, TESTS / "inspected_sessions.py", folder], check=True, timeout=300)
    return folder


@pytest.mark.parametrize("name", ["dump_v1", "dump_v1_two_devices"])
def test_v1_tensors_are_those_that_tensorflow_reads(name):
    dump, expected = reference(name)
    fields = "device", "node_name", "output_slot", "debug_op", "timestamp"
    assert [(t.device, t.node, t.slot, t.debug_op, t.timestamp) for t in dump.tensors()] == [
        tuple(datum[field] for field in fields) for datum in expected["data"]
    ]
    by_key = {}
    for datum in expected["data"]:
        by_key.setdefault(tuple(datum[field] for field in fields[1:4]), []).append(datum["tensor"])
    for key, tensors in by_key.items():
        for array, tensor in zip(dump.values(*key), tensors, strict=True):
            assert_same(array, tensor)
    bad = dump.tensors(debug_op="DebugIdentity", filter="has_inf_or_nan")
    assert [str(t.timestamp) for t in bad] == [file.rpartition("_")[2] for file in expected["bad_files"]]


def test_v1_graph_is_seen_without_its_debug_nodes():
    dump, expected = reference("dump_v1")
    assert sorted(dump.nodes()) == [node["name"] for node in expected["nodes"]]
    for node in expected["nodes"]:
        assert dump.node(node["name"]).op == node["op"]
        assert names(dump.inputs(node["name"])) == node["inputs"]
        controls = [link for link in dump.inputs(node["name"], control=True) if link.control]
        assert names(controls) == node["control_inputs"]
        readers = {
            n["name"] for n in expected["nodes"] for i in n["inputs"] if i.split(":")[0] == node["name"]
        }
        assert {link.node for link in dump.consumers(node["name"])} == readers


def test_a_tree_has_each_node_at_its_least_depth_and_each_edge_once():
    dump, expected = reference("dump_v1")
    inputs = {node["name"]: [name.split(":")[0] for name in node["inputs"]] for node in expected["nodes"]}
    reached = {"total"}
    for depth in range(1, 14):
        edges = sum(len(inputs[node]) for node in reached)
        reached |= {source for node in reached for source in inputs[node]}
        links = dump.inputs("total", depth)
        assert ({link.node for link in links} | {"total"}, len(links)) == (reached, edges)
    assert dump.inputs("total", None) == links


def test_inputs_cross_devices():
    dump, _ = reference("dump_v1_two_devices")
    assert names(dump.inputs("root", None)) == ["neg/_1", "neg/_0", "neg", "c"]


def test_unknown_is_not_healthy():
    dump, _ = reference("dump_v1_two_devices")
    assert [(t.has_inf_or_nan, t.count, t.has_values) for t in dump.tensors("u")] == [(None, None, False)] * 3
    (clean,), (spoilt,) = (dump.tensors(node, 0, "DebugNanCount") for node in ("c", "root"))
    assert (clean.nan, clean.pos_inf, clean.has_inf_or_nan) == (0, None, None)
    assert (spoilt.nan, spoilt.pos_inf, spoilt.has_inf_or_nan) == (2, None, True)


@pytest.mark.parametrize("mode", MODES)
def test_v2_tensors_are_those_that_tensorflow_reads(mode):
    dump, expected = reference(f"dump_v2_{mode}")
    traces = expected["graph_execution_traces"]
    tensors = dump.tensors(pattern="^train_step/")
    assert [(t.node, t.slot, dump.node(t.node).op, t.debug_op) for t in tensors] == [
        (f"train_step/{trace['op_name']}", trace["output_slot"], trace["op_type"], mode) for trace in traces
    ]
    stored = [trace for trace in traces if trace["op_name"] == "log_p"]
    if mode == "FULL_TENSOR":
        for array, trace in zip(dump.values("log_p"), stored, strict=True):
            assert_same(array, trace["tensor"])
    else:
        with pytest.raises(ValueError, match=f"{mode} keeps no elements"):
            dump.values("log_p")
    bad = dump.tensors(filter="has_inf_or_nan")
    assert len(bad) == expected["num_alerts"]
    if mode in ("NO_TENSOR", "SHAPE"):
        assert {t.has_inf_or_nan for t in dump.tensors("log_p")} == {None}
    else:
        assert (bad[0].node, bad[0].step) == ("train_step/log_p", 1)
        assert (bad[0].neg_inf, bad[0].nan) == ((None, None) if mode == "CURT_HEALTH" else (1, 0))
    assert names(dump.inputs("log_p")) == ["train_step/p"]
    assert [frame.line for frame in dump.node("log_p").stack if frame.file == "/example/train.py"] == [15, 24]


def test_v2_eager_ops_are_wired_and_have_steps():
    dump, _ = reference("dump_v2_FULL_TENSOR")
    calls = dump.tensors(pattern="^__inference_train_step")
    assert [t.step for t in calls] == [0, 1, 2]
    assert {link.node for link in dump.inputs("Mul")} == {t.node for t in calls} | {None}
    assert dump.values("Mul")[0] == 2 * dump.values(calls[0].node)[0]


def test_a_circular_buffer_is_noted():
    dump, _ = reference("dump_v2_FULL_HEALTH_ring")
    assert any("circular buffer" in note for note in dump.notes)


def test_a_fresh_dump_reads_as_debug_dump_dir_reads_it(sessions):
    theirs = pickle.loads((sessions / "theirs.pickle").read_bytes())
    dump = whynan.load(sessions / "one")
    assert len(theirs["values"]["loop/square", 0, "DebugIdentity"]) == 4
    for key, arrays in theirs["values"].items():
        np.testing.assert_array_equal(dump.values(*key), arrays, strict=True)
    assert {node: set(names(dump.inputs(node))) for node in dump.nodes()} == {
        node: set(inputs) for node, inputs in theirs["inputs"].items()
    }
    bad = dump.tensors(debug_op="DebugIdentity", filter="has_inf_or_nan")
    assert bad and sorted((t.node, t.timestamp) for t in bad) == sorted(theirs["bad"])


def test_several_runs_and_muted_tensors_are_in_order(sessions):
    several, muted = whynan.load(sessions / "several"), whynan.load(sessions / "muted")
    assert [(t.run, t.step, t.has_inf_or_nan) for t in several.tensors("total")] == [
        (0, 0, False),
        (1, 1, True),
        (2, 2, True),
    ]
    assert math.isnan(several.values("total", step=2)[0])
    assert [len(muted.tensors("square", run=run)) for run in range(3)] == [0, 2, 4]
    assert "not healthy" in muted.notes[0]


def test_values_beyond_a_bound_are_not_infinite(sessions):
    (scaled,) = whynan.load(sessions / "bounded").tensors("scaled")
    assert (scaled.max, scaled.has_inf_or_nan, scaled.pos_inf, scaled.nan) == (20, None, None, 0)


def test_a_dump_without_graph_or_metadata(sessions):
    dump = whynan.load(sessions / "bare")
    (tensor,) = dump.tensors()
    assert (tensor.node, tensor.slot, tensor.debug_op, tensor.step) == (
        "dense/out",
        1,
        "DebugIdentityV3",
        None,
    )
    assert dump.values("dense/out", 1)[0].tolist() == [1, math.inf]
    assert dump.node("out").op is None and "no graph" in dump.notes[0]


@pytest.mark.parametrize("late", [0, 2, 9])
def test_an_input_dumped_after_its_result_is_refused(sessions, late):
    """`late` counts the turns of the loop through all runs."""
    shutil.copytree(sessions / "several", "dump")
    dump = whynan.load("dump")
    result = dump.tensors("loop/square")[late]
    (source,) = dump.inputs("loop/square")
    file = sorted(Path("dump").glob(f"*/{source.node}_{source.slot}_DebugIdentity_*"))[late]
    file.rename(file.with_name(f"{file.name.rpartition('_')[0]}_{result.timestamp + 1}"))
    message = f"loop/square:0 was dumped at {result.timestamp}, before its input {source.node}:{source.slot}"
    with pytest.raises(ValueError, match=message):
        whynan.load("dump")
    assert whynan.load("dump", validate=False).tensors("loop/square")
    outcome = command("inspect", "dump", "-c", "check")
    assert outcome.status == 2 and message in outcome.stderr


def test_overlapping_runs_are_in_order():
    """The first run ends after the second has begun, so its result seems to come before its input."""
    device = "_tfdbg_device_,job_localhost,replica_0,task_0,device_CPU_0"
    shutil.copytree(REFERENCE / "dump_v1", "dump", ignore=shutil.ignore_patterns("*_Debug*", "*core_meta*"))
    for node in (None, "words", None, "label", "words", "label"):
        if node is None:
            tfdbg.dump_core_metadata("dump", tfdbg.CoreMetadata())
        else:
            tfdbg.identity(np.ones(1), tensor_name=f"{node}:0", debug_urls=["file://dump"])
    assert [t.run for t in whynan.load("dump").tensors()] == [0, 1, 1, 1]
    min(Path("dump", device).glob("words_*")).unlink()
    with pytest.raises(ValueError, match="before its input words:0"):
        whynan.load("dump")


def test_a_tensor_of_no_node_is_refused():
    shutil.copytree(REFERENCE / "dump_v1", "dump")
    tfdbg.identity(np.ones(1), tensor_name="stranger:0", debug_urls=["file://dump"])
    with pytest.raises(ValueError, match="no graph of the dump has the node stranger"):
        whynan.load("dump")


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda dump: whynan.load("nowhere"), "no such folder"),
        (lambda dump: whynan.load(3), "bad argument"),
        (lambda dump: dump.node("nobody"), 'no node is named "nobody"'),
        (lambda dump: dump.node("y"), "2 nodes end in"),
        (lambda dump: dump.nodes("("), "bad regex"),
        (lambda dump: dump.tensors(filter="odd"), "no filter"),
        (lambda dump: dump.tensors(slot="0"), "bad argument"),
        (lambda dump: dump.values("total", 1), "total:1: no such tensor"),
        (lambda dump: dump.inputs("total", 0), "depth must be positive"),
    ],
)
def test_bad_arguments(ask, message):
    with pytest.raises(ValueError, match=message):
        ask(whynan.load(REFERENCE / "dump_v1"))


def test_numpy_is_imported_only_for_values():
    code = "import sys, whynan; whynan.load(sys.argv[1]).tensors(); print('numpy' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code, REFERENCE / "dump_v1"], text=True) == "False\n"
    )
