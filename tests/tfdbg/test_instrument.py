"""`whynan instrument` on TensorFlow graphs, which TensorFlow itself then runs."""

import codecs
import os
import random
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from graphs import (
    CASES,
    GRAPHS,
    control_flow,
    dumped,
    nodes,
    read,
    rewrite,
    save,
    save_v1_model,
    session_of,
    v1,
)
from harness import command, reporting

import whynan

pytestmark = pytest.mark.xdist_group("tensorflow")
MUTED = "--debug-op", "DebugNumericSummary(mute_if_healthy=true)"


@pytest.mark.parametrize("name", CASES)
def test_tf_names_gives_the_runtimes_own_graph(name):
    partition = GRAPHS / f"{name}.partition.pb"
    rewrite("instrument", partition, "--tf-names", "--watches", GRAPHS / f"{name}.watches.pbtxt")
    ours, theirs = nodes(read("out.pb")), nodes(read(GRAPHS / f"{name}.partition_debug.pb"))
    for node in (*ours.values(), *theirs.values()):
        node.op = node.op.replace("CopyHost", "Copy")
    assert ours == theirs

    rewrite("strip", "out.pb", out="back.pb")
    rewrite("strip", partition, out="plain.pb")
    wiring = [{n.name: n.input for n in read(path).node} for path in ("back.pb", "plain.pb")]
    assert wiring[0] == wiring[1]


@pytest.mark.parametrize("name", CASES)
def test_reference_graphs_run_the_same_and_dump(name):
    source = GRAPHS / f"{name}.pb"
    rewrite("instrument", source)
    feed = {"x:0": CASES[name]["runs"][0]["x"]}
    result = session_of("out.pb").run("y:0", feed)
    np.testing.assert_array_equal(result, session_of(source).run("y:0", feed))
    values = dumped()
    np.testing.assert_array_equal(values["x:0"], [feed["x:0"]])
    np.testing.assert_array_equal(values["y:0"], [result])
    if name.startswith("while"):
        (quotients,) = [seen for tensor, seen in values.items() if tensor.endswith("truediv:0")]
        assert len(quotients) == 3
        np.testing.assert_array_equal(quotients[-1], result)
    if name.startswith("cond"):
        assert sum(tensor.endswith(("Sqrt:0", "truediv:0")) for tensor in values) == 1

    rewrite("strip", "out.pb", out="back.pb")
    rewrite("strip", source, out="plain.pb")
    assert Path("back.pb").read_bytes() == Path("plain.pb").read_bytes()


def test_only_unhealthy_tensors_are_dumped_on_every_run():
    with tf.Graph().as_default() as graph:
        a, b, c = (tf.constant(value, name=name) for name, value in {"a": 10.0, "b": 0.0, "c": 0.0}.items())
        tf.multiply(tf.divide(a, b, name="x"), c, name="y")
    rewrite("instrument", save(graph), *MUTED, "--url", "file://one", "--url", "file://two")
    session = session_of("out.pb")
    assert np.isnan([session.run("y:0"), session.run("y:0")]).all()
    assert session.run("x:0") == np.inf
    for folder in ("one", "two"):
        assert {tensor: len(seen) for tensor, seen in dumped(folder).items()} == {"x:0": 3, "y:0": 2}
    finding = reporting("explain", "one").report["findings"][0]
    assert (finding["name"], "has no graph" in finding["explanation"]) == ("x", True)


def test_a_bound_counts_as_infinite():
    with tf.Graph().as_default() as graph:
        tf.subtract(tf.constant([20.0, 12.0], name="x"), 15.0 * tf.constant([0.5, 0.5]) + 10, name="y")
    spec = "DebugNumericSummary(mute_if_healthy=true; upper_bound=11)"
    rewrite("instrument", save(graph), "--debug-op", spec, "--node", "x$", "--node", "y$")
    session_of("out.pb").run("y:0")
    ((tensor, (summary,)),) = dumped().items()
    assert (tensor, list(summary[:12])) == ("x:0", [1, 2, 0, 0, 0, 0, 0, 2, 12, 20, 16, 16])


def test_reference_variables_stay_references():
    with tf.Graph().as_default() as graph:
        with tf.device("/cpu:1"):
            count = v1.Variable(1.0, name="count", use_resource=False)
        v1.assign_add(v1.assign_add(count, 2.0), 4.0, name="bump")
    rewrite("instrument", save(graph))
    session = session_of("out.pb", v1.ConfigProto(device_count={"CPU": 2}))
    session.run("count/Assign")
    assert [session.run("bump:0"), session.run("bump:0"), session.run("count:0")] == [7, 13, 13]
    values = dumped()
    assert values["bump:0"] == [7, 13]
    assert values["count:0"] == [whynan.tfdbg.Uninitialized("float32"), 1, 7]
    assert {t.device[-5:] for t in whynan.tfdbg.read_v1("whynan-dump").tensors if t.node_name == "count"} == {
        "CPU:1"
    }


@pytest.mark.parametrize("version", [1, 2])
def test_a_loaded_loop_still_has_a_gradient(version):
    with control_flow(version):
        with tf.Graph().as_default() as graph:
            x = v1.placeholder(tf.float32, [], name="x")
            y = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y * x), (0, x))[1]
            save_v1_model(graph, {"x": x}, {"y": tf.identity(y, "y")})
        rewrite("instrument", "model", "--dtype", "float", out="watched")
        with v1.Session(graph=tf.Graph()) as session:
            v1.saved_model.load(session, ["serve"], "watched")
            x, y = map(session.graph.get_tensor_by_name, ("x:0", "y:0"))
            assert session.run([y, *tf.gradients(y, x)], {x: 2}) == [8, 12]
    assert dumped()["y:0"] == [8]


def random_program(rng, x, depth):
    for _ in range(rng.randint(1, 3)):
        choice = rng.randrange(6 if depth else 4)
        if choice == 0:
            x = tf.concat(tf.split(x, 2)[::-1], 0)
        elif choice == 1:
            x = x * tf.math.top_k(x, 2).values[1]
        elif choice < 4:
            x = tf.sin(x) + rng.random()
        elif choice == 4:
            x = tf.cond(x[0] > 0.5, lambda x=x: random_program(rng, x, depth - 1), lambda x=x: x)
        else:
            step = lambda i, y, x=x: (i + 1, tf.reshape(random_program(rng, y, depth - 1) + x, [4]))  # noqa: E731
            turns = rng.randint(0, 2)
            x = tf.while_loop(lambda i, _, turns=turns: i < turns, step, (0, tf.reshape(x, [4])))[1]
    return x


@pytest.mark.parametrize("seed", range(8))
def test_nested_control_flow_and_its_gradient_are_unchanged(seed):
    with control_flow(1 + seed % 2), tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [4], name="x")
        rng = random.Random(seed)
        y = tf.identity(tf.map_fn(lambda s: random_program(rng, x * s, 2), tf.constant([1.0, 2.0])), "y")
        tf.identity(tf.gradients(y, x)[0], "slope")
    rewrite("instrument", save(graph), "--debug-op", "DebugNanCount", "--tolerate-failures")
    run = ["y:0", "slope:0"], {"x:0": [0.1, 0.7, 0.3, 0.9]}
    for ours, theirs in zip(session_of("out.pb").run(*run), session_of("in.pb").run(*run), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    assert {"x:0", "y:0", "slope:0"} < set(dumped())
    rewrite("strip", "out.pb", out="back.pb")
    assert read("back.pb") == read("in.pb")


def test_a_keras_saved_model_keeps_its_variables_and_signatures():
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input([5, 3]), layers.LSTM(4), layers.BatchNormalization(), layers.Dense(2)]
    )
    model.export("model", verbose=False)
    rewrite("instrument", "model", "--dtype", "float", out="watched")
    x = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("float32")
    loaded = tf.saved_model.load("watched")
    assert not Path("whynan-dump").exists()
    (result,) = loaded.signatures["serving_default"](tf.constant(x)).values()
    np.testing.assert_allclose(result, model(x), rtol=1e-5, atol=1e-6)
    values = dumped()
    assert any(np.array_equal(seen[-1], result) for seen in values.values())
    assert {len(seen) for tensor, seen in values.items() if "lstm_cell" in tensor and "Tanh" in tensor} == {5}
    assert len(loaded.variables) == len(model.variables)

    with v1.Session(graph=tf.Graph()) as session:  # as TensorFlow Serving loads it
        signature = v1.saved_model.load(session, ["serve"], "watched").signature_def["serving_default"]
        (feed,), (fetch,) = signature.inputs.values(), signature.outputs.values()
        np.testing.assert_allclose(session.run(fetch.name, {feed.name: x}), result, rtol=1e-5, atol=1e-6)

    rewrite("strip", "watched", out="back")
    assert Path("back/saved_model.pb").read_bytes() == Path("model/saved_model.pb").read_bytes()
    back = tf.saved_model.load("back")
    np.testing.assert_allclose(back.serve(x), result, rtol=1e-5, atol=1e-6)


def test_what_xla_compiles_is_left_out():
    module = tf.Module()
    inner = tf.function(lambda x: tf.exp(x), jit_compile=True)
    module.f = tf.function(lambda x: tf.sqrt(inner(x)), input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(module, "model")
    assert "XLA compiles them" in rewrite("instrument", "model", out="watched").stderr
    assert tf.saved_model.load("watched").f(0.0) == 1
    assert any("Sqrt" in tensor for tensor in dumped())


def test_text_graphs_and_watch_files_as_people_save_them():
    watches = '# mine\r\ndebug_tensor_watch_opts:{node_name:"%s" debug_ops:["DebugNanCount"]\r\n'
    watches += '\tdebug_urls: "file://d"}\r\n'
    Path("w.pbtxt").write_bytes(codecs.BOM_UTF8 + (watches % "Log" + watches % "absent").encode())
    outcome = rewrite("instrument", GRAPHS / "assert.pbtxt", "--watches", "w.pbtxt", out="out.pbtxt")
    assert outcome.stderr == "whynan: warning: the watch of absent:0 matches nothing\n"
    assert 'op: "DebugNanCount"' in Path("out.pbtxt").read_text()
    rewrite("strip", Path("out.pbtxt").rename("OUT.PBTXT"), out="back.pb")
    rewrite("strip", GRAPHS / "assert.pb", out="plain.pb")
    assert nodes(read("back.pb")) == nodes(read("plain.pb"))


def test_unknown_fields_and_ops_survive():
    graph = read(GRAPHS / "no_debug_ops.pb")
    unknown = b"\xa2\x06\x05later"
    for message in (graph, *graph.node):
        message.MergeFromString(unknown)
    graph.node.add(name="mine", op="MyOwnOp", input=["y"])
    Path("in.pb").write_bytes(graph.SerializeToString())
    assert "the outputs of MyOwnOp are unknown" in rewrite("instrument", "in.pb").stderr
    assert Path("out.pb").read_bytes().count(unknown) == len(graph.node)


def test_watch_graph_fills_run_options():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [], name="x")
        y = tf.cast(tf.add(tf.sqrt(x, name="root"), x), tf.int32, name="y")
    options = v1.RunOptions()
    selection = {"tensor_dtype_regex_allowlist": "float", "op_type_regex_denylist": ["Add", "Place"]}
    whynan.tfdbg.watch_graph(options, graph, "DebugIdentity", "file://d", **selection)
    whynan.tfdbg.add_debug_tensor_watch(options, "y", 0, " DebugNanCount ", ["file://d"], global_step=4)
    v1.Session(graph=graph).run(y, {x: 9}, options)
    assert dumped("d") == {"root:0": [3], "y:0": [[0]]}
    assert whynan.tfdbg.read_v1("d").runs[0].global_step == 4
    with pytest.raises(ValueError, match="regex"):
        whynan.tfdbg.watch_graph(options, graph, debug_urls="file://d", node_name_regex_allowlist="(")
    with pytest.warns(UserWarning, match="no tensor"):
        whynan.tfdbg.watch_graph(options, graph, debug_urls="file://d", node_name_regex_allowlist="none")


def dangling(graph):
    graph.node[-1].input[0] = "gone\x1b[2J"


def twice(graph):
    graph.node.add().CopyFrom(graph.node[0])


def no_such_slot(graph):
    graph.node[-1].input[0] += ":7"


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (dangling, [], "in.pb: y has the input gone\\x1b[2J, which is not in the graph"),
        (twice, [], "in.pb: two nodes are named x"),
        (no_such_slot, [], "has no such output"),
        (lambda graph: graph.SerializeToString()[:100], [], "in.pb: not a whole GraphDef"),
        (lambda _: b"node { name: 'x' }", [], "in.pb: not a whole GraphDef"),
        (lambda graph: graph.Clear(), [], "it is empty"),
        (None, ["--node", "a("], 'the regex "a(" is bad'),
        (None, ["--debug-op", "DebugNanCount(x=1)"], "unknown attribute"),
        (None, ["--debug-op", "DebugIdentityV2"], "belongs to a v2 dump"),
        (None, ["--debug-op", "DebugNanCount"], "DebugNanCount cannot take Greater:0, which is bool"),
        (None, ["--url", "dump"], "file://FOLDER"),
        (None, ["--watches", "in.pb"], "in.pb: not a DebugOptions in text"),
        (None, ["--watches", "none"], "none: cannot be read"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(damage, options, message):
    graph = read(GRAPHS / "assert.pb")
    Path("in.pb").write_bytes((damage and damage(graph)) or graph.SerializeToString())
    outcome = command("instrument", "in.pb", "-o", "out.pb", *options)
    assert (outcome.status, os.listdir()) == (2, ["in.pb"])
    assert message in outcome.stderr


def test_the_input_is_never_written_to():
    Path("in.pb").write_bytes(original := (GRAPHS / "assert.pb").read_bytes())
    Path("link.pb").symlink_to("in.pb")
    rewrite("strip", GRAPHS / "saved_model", out="model")
    for source, out in [
        ("in.pb", "./in.pb"),
        ("link.pb", "in.pb"),
        ("model", "model/"),
        ("model", "model/in"),
    ]:
        assert "never changed" in command("instrument", source, "-o", out).stderr
    assert "new or empty folder" in command("strip", GRAPHS / "saved_model", "-o", "model").stderr
    assert Path("in.pb").read_bytes() == original
    rewrite("instrument", "in.pb")
    assert "instrumented already" in command("instrument", "out.pb", "-o", "again.pb").stderr
