"""`python inspected_sessions.py FOLDER` dumps real sessions, and pickles what DebugDumpDir says of them."""

import pickle
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.debug.lib import debug_data, debug_utils

import whynan

v1 = tf.compat.v1


def dump_runs(root, debug_ops, feeds):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder("float32", [3], "x")
        scaled = tf.multiply(x, 2.0, "scaled")
        # It overflows in the third turn, if x is large.
        _, grown = tf.while_loop(
            lambda i, _: i < 4, lambda i, y: (i + 1, tf.square(y, "square")), (0, scaled), name="loop"
        )
        total = tf.reduce_sum(tf.cond(x[0] > 0, lambda: grown, lambda: -grown), name="total")
        with v1.Session() as session:
            for step, (name, value) in enumerate(feeds):
                options = v1.RunOptions()
                debug_utils.watch_graph(
                    options,
                    graph,
                    debug_ops,
                    f"file://{root}",
                    tensor_dtype_regex_allowlist="float",
                    global_step=step,
                )
                session.run(total, {"x:0": [1, 1, 1], name: value}, options)


def dump_as_an_instrumented_graph(root):
    tf.raw_ops.DebugIdentityV3(
        input=tf.constant([1.0, np.inf]),
        device_name="/job:localhost/replica:0/task:0/device:CPU:0",
        tensor_name="dense/out:1",
        debug_urls=[f"file://{root}"],
    )


def main(folder):
    dump_as_an_instrumented_graph(folder / "bare")
    v1.disable_control_flow_v2()
    feeds = [("x:0", [0.5, 0, -0.25]), ("x:0", [-1, 1e6, 0]), ("scaled:0", [0, np.nan, 1])]
    dump_runs(folder / "one", ["DebugIdentity", "DebugNumericSummary"], feeds[1:2])
    dump_runs(folder / "several", "DebugIdentity", feeds)
    dump_runs(folder / "muted", "DebugNumericSummary(mute_if_healthy=true)", feeds)
    dump_runs(folder / "bounded", "DebugNumericSummary(upper_bound=11)", [("x:0", [10, 1, 1])])
    dump = debug_data.DebugDumpDir(str(folder / "one"))
    keys = {(datum.node_name, datum.output_slot, datum.debug_op) for datum in dump.dumped_tensor_data}
    bad = dump.find(debug_data.has_inf_or_nan)
    theirs = {
        "values": {key: dump.get_tensors(*key) for key in keys},
        "inputs": {node: dump.node_inputs(node) for node in dump.nodes()},
        "bad": [(datum.node_name, datum.timestamp) for datum in bad if datum.debug_op == "DebugIdentity"],
    }
    (folder / "theirs.pickle").write_bytes(pickle.dumps(theirs))
    # TensorFlow has an RE2 of its own.
    assert whynan.load(folder / "one").nodes("^tot.l$") == ["total"]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
