"""The gRPC debug server and sink with each other, and with bad input."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from harness import command, reporting
from serve_harness import PATIENCE, field, metadata_event, send_events, send_message, serving, tensor_event

from whynan import tfdbg


@pytest.fixture
def server():
    with tfdbg.DebugServer("dump") as server:
        yield server


def node(name, op, *inputs):
    return field(1, field(1, name) + field(2, op) + b"".join(field(3, source) for source in inputs))


def run_log(url, step, x, name="y"):
    graph_def = node(b"x", b"Placeholder") + node(name.encode(), b"Log", b"x") if step == 0 else b""
    with tfdbg.grpc_run(url, step, graph_def=graph_def, fetches=[f"{name}:0"]), np.errstate(all="ignore"):
        tfdbg.identity(np.float32([x]), "x:0", [url])
        tfdbg.identity(np.log(np.float32([x])), f"{name}:0", [url])


def test_a_finding_comes_with_its_run_and_agrees_with_explain(server):
    for step, x in enumerate([1, 2, -1, -1]):
        run_log(server.url, step, x)
        assert len(server.findings) == (step >= 2)
    (live,) = server.findings
    (stored,) = reporting("explain", "dump").report["findings"]
    assert (live.name, live.step) == ("y", 2)
    assert (live.cause, live.step, live.explanation) == (
        stored["cause"],
        stored["step"],
        stored["explanation"],
    )


def test_ops_outside_a_run_arrive_before_they_return(server):
    values = [
        np.zeros((0, 2), "f"),
        np.float16(2),
        np.array([b"a"], object),
        np.ones((2, 3)).T,
        np.complex64([1j]),
    ]
    for value in values:
        tfdbg.identity(value, "a/b:1", [server.url], device_name="/device:GPU:1")
    tfdbg.identity(tfdbg.Uninitialized("float32", (2,)), "v", [server.url])
    *tensors, unset = tfdbg.read_v1("dump").tensors
    for tensor, value in zip(tensors, values, strict=True):
        assert (tensor.device, tensor.node_name, tensor.output_slot) == ("/device:GPU:1", "a/b", 1)
        np.testing.assert_array_equal(tensor.value, value, strict=True)
    assert unset.value == tfdbg.Uninitialized("float32", (2,))


def test_many_clients_wait_at_once_and_go_on_one_by_one(server):
    def client(number):
        url = f"{server.url}/{number}"
        with tfdbg.grpc_run(url):
            tfdbg.identity(number, "off", [url], gated_grpc=True)
            tfdbg.identity(number, "stop", [url], gated_grpc=True)

    server.set_state("stop", "READ_WRITE")
    with ThreadPoolExecutor(24) as pool, server:
        runs = [pool.submit(client, number) for number in range(24)]
        deadline = time.monotonic() + PATIENCE
        while len(waiting := server.breakpoints(1)) < 24 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert sorted(one.value for one in waiting) == list(range(24))
        for one in waiting:
            assert not runs[one.value].done()
            assert server.release(one.number) == 1
            runs[one.value].result(PATIENCE)
            dump = tfdbg.read_v1(f"dump/client-{one.client}" if one.client else "dump")
            assert [(tensor.node_name, tensor.value) for tensor in dump.tensors] == [("stop", one.value)]


def test_it_outlives_a_client_that_is_killed_at_a_breakpoint(server):
    server.set_state("tensor", "READ_WRITE")
    program = f"from whynan import tfdbg; tfdbg.identity(1.0, debug_urls=[{server.url!r}])"
    with subprocess.Popen([sys.executable, "-c", program]) as client:
        waiting = server.breakpoints(PATIENCE)
        client.kill()
    assert [one.key for one in waiting] == ["tensor:0:DebugIdentity"]
    deadline = time.monotonic() + PATIENCE
    while server.breakpoints() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert server.release() == 0
    run_log(server.url, 0, -1)
    assert [finding.rank for finding in server.findings] == [1]


NONSENSE = {
    "malformed": [b"\xff\xff\xff"],
    "not the JSON": [metadata_event(b'{"input_names": ' + b"[" * 200_000 + b"]" * 200_000 + b', "a": 1}')],
    "not a watch key": [tensor_event(b"\xff\xfe")],
    "wrong length": [tensor_event(content=b"123")],
    "index 5 among 2": [tensor_event(numChunks=2, chunkIndex=5)],
    "not an integer": [tensor_event(numChunks=1e300)],
    "does not fit": [tensor_event(numChunks=2**60)] * 2,
    "lead its dump out": [tensor_event(b"../../out:0:DebugIdentity")],
    "larger than max": [field(4, bytes(65 << 20))],
}


@pytest.mark.parametrize("reason", NONSENSE)
def test_nonsense_ends_only_its_own_call(server, reason):
    with pytest.raises(grpc.RpcError) as refusal:
        send_events(server.url, *NONSENSE[reason])
    assert reason in refusal.value.details()
    run_log(server.url, 0, -1)
    assert len(server.findings) == 1
    assert os.listdir() == ["dump"]


def test_code_that_no_run_claims_is_stored(server):
    for method in "SendTracebacks", "SendSourceFiles":
        with pytest.raises(grpc.RpcError, match="malformed"):
            send_message(server.url, method, b"\xff\xff")
    send_message(server.url, "SendSourceFiles", field(1, field(2, b"../../a.py") + field(5, b"x = 1")))
    server.close()
    (source,) = tfdbg.read_v2("dump/unclaimed-code")[0].source_files
    assert (source.path, list(source.lines)) == ("../../a.py", ["x = 1"])
    assert os.listdir() == ["dump"]


def test_a_cut_tensor_is_not_taken_for_health(server):
    send_events(server.url, metadata_event(), tensor_event(), tensor_event(b"b:0:DebugIdentity", numChunks=2))
    report = reporting("explain", "dump").report
    assert report["verdict"] == "unchecked" and "in the middle of a tensor" in report["unwatched"][0]["what"]


def test_the_disk_limit_drops_data_and_spares_the_run():
    with serving("--max-disk", "1MB", stdin=None, preexec_fn=lambda: os.close(0)) as server:
        for _ in range(5):
            tfdbg.identity(np.ones(100_000, "f"), debug_urls=[server.url])
        server.hear("limit of 1048576 bytes")
        server.process.terminate()
        assert server.wait() == 0
    assert len(tfdbg.read_v1("dump").tensors) == 2
    assert reporting("explain", "dump").report["verdict"] == "unchecked"


def test_names_cannot_drive_the_terminal():
    name = "\x1b]0;title\x07\x9b"
    with serving("--break", "*") as server, ThreadPoolExecutor(1) as pool:
        run_log(f"{server.url}/{name}", 0, -1, name)
        server.hear("FAULT")
        waiting = pool.submit(tfdbg.identity, 1.0, name, [server.url])
        server.hear("breakpoint 1")
        server.say("list")
        server.hear("  breakpoint 1")
        server.say("break a:b")
        server.hear("not a number")
        server.say("what")
        server.hear("the commands are")
        server.process.send_signal(signal.SIGINT)
        assert (waiting.result(PATIENCE), server.wait()) == (1.0, 0)
    text = "".join(server.heard)
    assert text.count("\\x1b]0;title") >= 5 and text.replace("\n", "").isprintable()


@pytest.mark.parametrize("listens", [False, True])
def test_a_client_whose_server_is_away_fails_in_seconds(listens):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        url = f"grpc://127.0.0.1:{silent.getsockname()[1]}"
        start = time.monotonic()
        with pytest.raises(ConnectionError, match=url):
            tfdbg.identity(1.0, debug_urls=[url, "file://dump"])
        assert time.monotonic() - start < 10
    assert len(tfdbg.read_v1("dump").tensors) == 1


def test_a_client_whose_server_dies_at_a_breakpoint_fails():
    with ThreadPoolExecutor(1) as pool:
        with serving("--break", "tensor") as server:
            waiting = pool.submit(tfdbg.identity, 1.0, debug_urls=[server.url])
            server.hear("breakpoint 1")
        assert isinstance(waiting.exception(10), ConnectionError)


def test_it_listens_on_loopback_and_refuses_a_bad_start(server):
    assert server.url.startswith("grpc://127.0.0.1:")
    tfdbg.identity(1.0, debug_urls=[server.url])
    Path("file").touch()
    Path("without").mkdir()
    Path("without/grpc.py").write_text("raise ImportError")
    for reason, words, env in [
        ("port is taken", ["--out", "other", "--port", server.url.rpartition(":")[2]], None),
        ("already holds", ["--out", "dump", "--port", "0"], None),
        ("cannot be written", ["--out", "file/below", "--port", "0"], None),
        ("not in range", ["--out", "other", "--port", "70000"], None),
        ("not a number", ["--out", "other", "--port", "0", "--watch", "a:b"], None),
        ("whynan[grpc]", ["--out", "other", "--port", "0"], {"PYTHONPATH": "without"}),
    ]:
        outcome = command("serve", *words, env=env, stdin=subprocess.DEVNULL)
        assert outcome.status == 2 and reason in outcome.stderr and "Traceback" not in outcome.stderr
    with pytest.raises(ValueError, match="READ_ONLY"):
        server.set_state("a", "on")
