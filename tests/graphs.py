"""Loads, runs and rewrites TensorFlow graphs for the tests of `instrument` and `strip`."""

import contextlib
import json
from pathlib import Path

import tensorflow as tf
from harness import REFERENCE, command

import whynan

v1 = tf.compat.v1
GRAPHS = REFERENCE / "graphs"
_EXPECTED = json.loads((GRAPHS / "expected.json").read_text())["graphs"]
CASES = {case["name"]: case for case in _EXPECTED if case["name"] != "saved_model"}


def read(path):
    return v1.GraphDef.FromString(Path(path).read_bytes())


def save(graph, name="in.pb"):
    Path(name).write_bytes(graph.as_graph_def().SerializeToString())
    return name


def rewrite(job, source, *options, out="out.pb"):
    outcome = command(job, source, "-o", out, *options)
    assert outcome.status == 0, outcome.stderr
    return outcome


def nodes(graph_def):
    """By name, those of its functions too."""
    inner = {f"{f.signature.name}/{n.name}": n for f in graph_def.library.function for n in f.node_def}
    return {**{node.name: node for node in graph_def.node}, **inner}


def session_of(path, config=None):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(read(path), name="")
    return v1.Session(graph=graph, config=config)


def dumped(folder="whynan-dump"):
    """The values of each tensor, in the order of time."""
    values = {}
    for tensor in whynan.tfdbg.read_v1(folder).tensors:
        values.setdefault(f"{tensor.node_name}:{tensor.output_slot}", []).append(tensor.value)
    return values


@contextlib.contextmanager
def control_flow(version):
    (v1.enable_control_flow_v2 if version == 2 else v1.disable_control_flow_v2)()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


def save_v1_model(graph, inputs, outputs):
    with v1.Session(graph=graph) as session:
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, "model", inputs, outputs)
