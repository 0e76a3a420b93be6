"""`whynan strip`, against Grappler's debug stripper and by running the result."""

import numpy as np
import pytest
import tensorflow as tf
from graphs import CASES, GRAPHS, control_flow, nodes, read, rewrite, save, save_v1_model, session_of, v1
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

pytestmark = pytest.mark.xdist_group("tensorflow")


def essence(node):
    """Grappler also drops colocation, and spells a constant of zeros with no values."""
    attributes = {name: value for name, value in node.attr.items() if name != "_class"}
    if node.op == "Const":
        attributes["value"] = tf.make_ndarray(node.attr["value"].tensor).tolist()
    return node.op, list(node.input), node.device, attributes


@pytest.mark.parametrize("name", CASES)
def test_equals_grappler(name):
    printed = rewrite("strip", GRAPHS / f"{name}.pb").stdout
    ours, theirs = nodes(read("out.pb")), nodes(read(GRAPHS / f"{name}.stripped.pb"))
    for node in theirs.values():
        if node.op == "CheckNumericsV2":
            node.op = "Identity"
            del node.attr["message"]
    assert {key: essence(node) for key, node in ours.items()} == {
        key: essence(n) for key, n in theirs.items()
    }
    for key, node in nodes(read(GRAPHS / f"{name}.pb")).items():
        assert (f"{key}: {node.op} → {ours[key].op}\n" in printed) == (node.op != ours[key].op)


@pytest.mark.parametrize("options", [[], ["--prune"]])
@pytest.mark.parametrize("name", CASES)
def test_the_result_runs_where_the_checks_failed(name, options):
    rewrite("strip", GRAPHS / f"{name}.pb", *options)
    session = session_of("out.pb")
    for run in CASES[name]["runs"]:
        result = session.run("y:0", {"x:0": run["x"]})
        if "output" in run["stripped"]:
            np.testing.assert_allclose(result, np.float32(run["stripped"]["output"]["values"]), rtol=1e-6)


def test_prune_takes_only_what_the_checks_needed():
    with tf.Graph().as_default() as graph:
        x, limit = (v1.placeholder(tf.float32, [], name=name) for name in ("x", "limit"))
        calls = v1.Variable(0.0, name="calls", use_resource=False)
        metric = tf.square(shared := tf.add(x, x, name="shared"), name="metric")
        with tf.control_dependencies([v1.assign_add(calls, 1.0)]):
            is_small = tf.less(tf.abs(metric, name="size"), limit, name="is_small")
        with tf.control_dependencies([tf.raw_ops.Assert(condition=is_small, data=[x])]):
            tf.negative(shared, name="y")
    printed = rewrite("strip", save(graph), "--prune", "--keep", "metric").stdout
    assert set(nodes(read("in.pb"))) - set(nodes(read("out.pb"))) == {"size", "is_small"}
    assert "is_small: Less → removed" in printed
    session = session_of("out.pb")
    session.run("calls/Assign")
    assert [session.run("y:0", {"x:0": 2}), session.run("calls:0")] == [-4, 1]


@pytest.mark.parametrize("options", [[], ["--prune"]])
def test_a_saved_models_functions_are_stripped(options):
    rewrite("strip", GRAPHS / "saved_model", *options, out="model")
    with open("model/saved_model.pb", "rb") as file:
        ops = {
            node.op for node in nodes(SavedModel.FromString(file.read()).meta_graphs[0].graph_def).values()
        }
    assert not ops & {"Assert", "CheckNumerics"}
    models = [tf.saved_model.load(path) for path in (str(GRAPHS / "saved_model"), "model")]
    original, stripped = (model.signatures["serving_default"] for model in models)
    good, bad = tf.constant([[1.0, 2.0, 4.0]]), tf.constant([[1.0, 0.0, -1.0]])
    np.testing.assert_array_equal(*original(x=good).values(), *stripped(x=good).values())
    with pytest.raises(tf.errors.InvalidArgumentError):
        original(x=bad)
    assert stripped(x=bad)["y"].shape == (1, 1)


def test_prune_keeps_what_a_saved_model_names_elsewhere():
    with control_flow(1), tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [2], name="x")
        sparse = tf.sparse.from_dense(x)
        v1.add_to_collection("losses", loss := tf.reduce_sum(x * x))
        with v1.colocate_with(anchor := tf.exp(x)):
            y = tf.negative(x)
        checks = [
            v1.assert_positive(x),
            tf.print(loss, anchor, sparse.values, tf.sin(x, name="only_printed")),
        ]
        with tf.control_dependencies(checks):
            y = tf.identity(y, "y")
        save_v1_model(graph, {"x": x}, {"y": y, "sparse": sparse})
    assert "only_printed: Sin → removed" in rewrite("strip", "model", "--prune", out="lean").stdout
    with v1.Session(graph=tf.Graph()) as session:
        v1.saved_model.load(session, ["serve"], "lean")
        results = session.run(["y:0", sparse.values.name, *v1.get_collection("losses")], {"x:0": [0, -2]})
    assert [np.ravel(result).tolist() for result in results] == [[0, 2], [-2], [4]]
