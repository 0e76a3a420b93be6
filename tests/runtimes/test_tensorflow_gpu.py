"""TensorFlow's path for GPUs, on a second CPU device that whynan is told to treat as one."""

import json
import runpy

import pytest
from harness import TESTS, assert_as_labelled, assert_blamed, gaps, labels, sample_of, script, watch

PRELUDE = """
import os, runpy, sys, keras, numpy as np, tensorflow as tf
os.environ["WHYNAN_TF_DEVICE"] = "CPU:1"
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
scope = tf.device("/CPU:1")
scope.__enter__()
"""
PROGRAMS = labels("zoo", "tensorflow") + labels("programs/tensorflow", "tensorflow")
CASES = [
    pytest.param(path, compiled, id=f"{path.parent.name}/{path.stem}-{compiled}")
    for path in sorted((TESTS / "cases").glob("*/*.py"))
    for compiled in (False, True, "xla")
    if "tensorflow" not in runpy.run_path(str(path)).get("NOT_IN", ())
]
LOST = "truth values or indices that a non-finite value decided"


def on_device(body, **options):
    path = script(body, prelude=PRELUDE)
    return watch(path, framework="tensorflow", **options), path


@pytest.mark.parametrize(("path", "label"), sample_of(PROGRAMS, 6))
def test_programs(path, label):
    report, _ = on_device(f"runpy.run_path({str(path)!r}, run_name='__main__')")
    assert_as_labelled(report, path, label)
    assert not any("failed" in what for what in gaps(report))


@pytest.mark.parametrize(("path", "compiled"), sample_of(CASES, 10))
def test_cases(path, compiled):
    report, _ = on_device(f"""
        sys.path.insert(0, {str(TESTS)!r})
        import any_runtime
        case = runpy.run_path({str(path)!r})
        result = any_runtime.run_tensorflow(case["compute"], case["VALUES"], {compiled!r})
        assert result.device.endswith("CPU:1")
        case["use"](result) if "use" in case else print(np.asarray(result))
    """)
    found = {"verdict": report["verdict"], **(report["findings"] or [{}])[0]}
    expected = runpy.run_path(str(path))["EXPECTED"]
    is_lost = (
        compiled is True and found["verdict"] == "unchecked" and any(LOST in gap for gap in gaps(report))
    )
    assert is_lost or {key: found.get(key) for key in expected} == expected


def test_tensors_stay_on_the_device_until_one_is_not_finite():
    report, path = on_device("""
        from tensorflow.python.client import pywrap_tf_session as c
        v1 = tf.compat.v1
        with tf.Graph().as_default(), tf.device("/CPU:1"), v1.Session() as session:
            x = v1.placeholder(tf.float32, (64, 64))
            loss = tf.reduce_mean(tf.math.log(x @ x - 1))  # born
            # The public `run` would give no word of whynan's nodes.
            options = c.TF_NewBufferFromString(v1.RunOptions(trace_level="FULL_TRACE").SerializeToString())
            for fed in 1, 0:
                buffer = c.TF_NewBuffer()
                session._run(None, loss, {x: np.full((64, 64), fed)}, options, buffer)
                devices = v1.RunMetadata.FromString(c.TF_GetBuffer(buffer)).step_stats.dev_stats
                print(sum(" = IdentityN(" in node.timeline_label and node.node_name.startswith("held/")
                          for device in devices for node in device.node_stats))
    """)
    assert report["stdout"].split() == ["0", "1"]
    assert_blamed(report, path, op="log")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_inside_a_graph", [False, True])
def test_a_compiled_step_counts_though_nothing_is_copied(is_inside_a_graph, dtype):
    report, path = on_device(f"""
        weight = tf.Variable(tf.constant(2.5, tf.{dtype}, (4, 4)))
        @tf.function(jit_compile=True)
        def update():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sqrt(weight))  # born
            weight.assign_sub(tf.sign(tape.gradient(loss, weight)))
        step = tf.function(lambda: update()) if {is_inside_a_graph} else update
        for _ in range(5):
            step()
    """)
    assert_blamed(report, path, op="sqrt", step=3)


@pytest.mark.parametrize("update", ["assign_add(x)", "scatter_sub(tf.IndexedSlices(-x, tf.range(2)))"])
def test_a_sum_that_overflows_its_variable(update):
    path = script(
        f"""
        import json, whynan
        for term in 1e30, 3e38:
            with whynan.watch(level="sentinel") as watched:
                total = tf.Variable([1.0, 1.0])
                @tf.function
                def add(x):
                    total.{update}  # born
                for _ in range(2):
                    add(tf.constant([1.0, term]))
            print(json.dumps(watched.to_dict()))
        """,
        prelude=PRELUDE,
    )
    fits, overflows = map(json.loads, watch(path, None, framework="tensorflow")["stdout"].splitlines())
    assert fits["verdict"] == "healthy", fits
    assert_blamed(overflows, path, cause="overflow")


def test_a_comparison_that_leaves_the_graph_is_never_healthy():
    report, _ = on_device("""
        predict = tf.function(lambda x: tf.math.log(x) > 0.5)
        print(predict(tf.constant([-1.0, -2.0])).numpy())
    """)
    assert report["verdict"] == "unchecked" and any(LOST in gap for gap in gaps(report))


def test_a_graph_that_is_all_on_a_gpu_gets_ops_that_have_gpu_kernels():
    """The optimiser works on a description of the devices, and so needs no GPU."""
    report, _ = on_device("""
        import json
        from tensorflow.core.protobuf import device_properties_pb2
        from tensorflow.python.framework import kernels
        from tensorflow.python.grappler import _pywrap_tf_optimizer, cluster
        from whynan._tensorflow.graphs import _Run
        GPU = "/job:localhost/replica:0/task:0/device:GPU:0"
        with tf.Graph().as_default() as graph, tf.device(GPU):
            for dtype in tf.float16, tf.bfloat16, tf.float32, tf.float64:
                x = tf.compat.v1.placeholder(dtype, (8, 8))
                graph.add_to_collection("train_op", tf.math.log(x @ x))
                handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=(8, 8))
                graph.add_to_collection("train_op", tf.raw_ops.AssignAddVariableOp(resource=handle, value=x))
            model = tf.compat.v1.train.export_meta_graph()
        gpu = device_properties_pb2.NamedDevice(name=GPU, properties={"type": "GPU"})
        devices = cluster.Cluster(devices=[gpu])
        config = tf.compat.v1.ConfigProto(graph_options={"rewrite_options": {"min_graph_nodes": -1}})
        with _Run(graph):
            optimised = _pywrap_tf_optimizer.TF_OptimizeGraph(
                devices.tf_cluster, config.SerializeToString(), model, False, "graph", False)

        def has_kernel(node):
            return any(
                kernel.device_type in (node.device.split(":")[-2], "DEFAULT")
                and all(node.attr[rule.name].type in rule.allowed_values.list.type
                        for rule in kernel.constraint)
                for kernel in kernels.get_registered_kernels_for_op(node.op).kernel)

        added = [node for node in optimised.node if "_whynan" in node.name]
        print(json.dumps([(n.device == GPU, n.op, n.attr["T"].type, has_kernel(n)) for n in added]))
    """)
    added = json.loads(report["stdout"])
    assert [node for node in added if not node[3]] == []
    assert {op for is_on_gpu, op, *_ in added if is_on_gpu} == {
        "Cast",
        "DebugNumericSummaryV2",
        "AddN",
        "IdentityN",
        "L2Loss",
        "ReadVariableOp",
    }
    assert len({dtype for _, op, dtype, _ in added if op == "DebugNumericSummaryV2"}) == 3
