"""`whynan serve` and the grpc:// sink, each with real TensorFlow at the other end."""

import json
import signal
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
from harness import TESTS, assert_blamed, reporting
from serve_harness import Talker, field, serving

from whynan import tfdbg

pytestmark = pytest.mark.xdist_group("grpc")
SCRIPT = TESTS / "tf_grpc.py"


class TensorFlow(Talker):
    def start(self, *call):
        self.say(json.dumps(call))

    def result(self):
        return json.loads(self.hear(patience=120))

    def __call__(self, *call):
        self.start(*call)
        return self.result()


@pytest.fixture(scope="module")
def tensorflow():
    process = TensorFlow([sys.executable, SCRIPT])
    yield process
    process.process.kill()
    process.wait()


@pytest.fixture
def tf(tensorflow):
    assert tensorflow("new_session") is None
    return tensorflow


def dumped_nodes():
    return [tensor.node_name for tensor in tfdbg.read_v1("dump").tensors]


def test_gates_a_breakpoint_and_a_large_tensor(tf):
    with serving() as server:
        assert tf("run", server.url, [1]) == "0.0"
        assert dumped_nodes() == []
        server.say("list")
        assert server.hear("logarithm").split() == ["DISABLED", "logarithm:0:DebugIdentity"]

        server.say("watch logarithm")
        server.hear("READ_ONLY from the next run")
        tf("run", server.url, 5_000_000)
        (large,) = tfdbg.read_v1("dump").tensors
        np.testing.assert_allclose(large.value, np.log(np.arange(1, 5_000_001)), 1e-6)

        server.say("disable logarithm")
        server.say("break total:0:DebugIdentity")
        server.hear("READ_WRITE")
        for number, release in enumerate([lambda: server.say("continue"), lambda: server.say("c 2")], 1):
            tf.start("run", server.url, [1])
            assert "total:0:DebugIdentity, float32 []: 0 NaN" in server.hear(f"breakpoint {number}")
            answers = len(tf.heard)
            time.sleep(0.3)
            assert len(tf.heard) == answers
            release()
            assert tf.result() == "0.0"
        assert dumped_nodes() == ["logarithm", "total", "total"]

        tf.start("run", server.url, [1])
        server.hear("breakpoint 3")
        server.process.send_signal(signal.SIGINT)
        assert tf.result() == "0.0"
        assert server.wait() == 0
    dump = tfdbg.read_v1("dump")
    assert (len(dump.runs), len(dump.graphs), dump.problems) == (5, 1, [])

    # The breakpoint went with its server.
    with tfdbg.DebugServer("next", int(server.url.rpartition(":")[2])):
        assert tf("run", server.url, [1]) == "0.0"


def test_a_finding_is_told_once_as_it_comes_with_its_line(tf):
    with serving("--watch", "*") as server:
        assert tf("run_with_source", server.url, [[1], [0], [0], [1]]) == ["0.0", "nan", "nan", "0.0"]
        server.hear("FAULT")
        assert "tf.math.log(x" in server.hear("born")
        server.say("quit")
        assert server.wait() == 0
    assert sum("FAULT" in line for line in server.heard) == 1
    assert_blamed(reporting("explain", "dump").report, SCRIPT, name="logarithm", cause="log-of-zero")


def test_the_paths_of_urls_keep_clients_apart(tf):
    with tfdbg.DebugServer("dump") as server:
        for _ in range(2):
            assert tf("run", server.url + "/good", [1], "DebugNumericSummary") == "0.0"
            assert tf("run", server.url + "/bad", [-1], "DebugNumericSummary") == "nan"
        assert [(finding.name, finding.rank) for finding in server.findings] == [("logarithm", 1)]
    assert [len(tfdbg.read_v1(folder).runs) for folder in ("dump", "dump/client-1")] == [2, 2]
    assert reporting("explain", "dump").report["findings"][0]["rank"] == 1


def test_strings_in_chunks_and_a_debug_node_of_the_graph_itself(tf):
    with tfdbg.DebugServer("dump") as server:
        server.set_state("words", "READ_ONLY")
        tf("run", server.url, 400_000, "DebugIdentity(gated_grpc=true)", "words:0")
        (words,) = tfdbg.read_v1("dump").tensors
        assert [float(word) for word in words.value] == list(range(1, 400_001))

        assert tf("run_own_debug_node", server.url + "/own") is None
        deadline = time.monotonic() + 30
        while "own:0:DebugIdentityV3" not in server.states() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert tfdbg.read_v1(Path("dump/client-1")).tensors[0].value.tolist() == [1, 2]


def test_our_sink_streams_to_tensorflows_servicer(tf):
    url = tf("serve") + "/ours"
    large = np.arange(5_000_000, dtype="f").reshape(1000, -1).T
    words = np.array([b"a" * 3_000_000, b"", b"b" * 3_000_000], object)
    graph_def = field(1, field(1, b"n" * 5_000_000))
    with tfdbg.grpc_run(url, 7, graph_def=graph_def, fetches=["a:0"]):
        tfdbg.identity(large, "a:0", [url])
        tfdbg.identity(words, "b:1", [url])
    graph, run, *tensors = tf("take_received")
    assert graph == ["n" * 10]
    assert (run["global_step"], run["grpc_path"], run["output_names"]) == (7, "/ours", ["a:0"])
    assert tensors == [
        ["a:0:DebugIdentity", "float32", [5000, 1000], zlib.crc32(large.tobytes())],
        ["b:1:DebugIdentity", "object", [3], zlib.crc32(b"".join(words))],
    ]

    def gated_run():
        with tfdbg.grpc_run(url):
            result = tfdbg.nan_count([np.nan], "c:0", [url], gated_grpc=True)
        return result.tolist(), tf("take_received")[1:]

    count = ["c:0:DebugNanCount", "int64", [1], zlib.crc32(np.int64(1).tobytes())]
    assert gated_run() == ([], [])
    tf("ask_servicer", "request_watch", "c", 0, "DebugNanCount")
    assert gated_run() == gated_run() == ([1], [count])
    tf("ask_servicer", "request_watch", "c", 0, "DebugNanCount", True)
    assert gated_run() == ([1], [count, "released"])
    tf("ask_servicer", "request_unwatch", "c", 0, "DebugNanCount")
    assert gated_run() == ([], [])
