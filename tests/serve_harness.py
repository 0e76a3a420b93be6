"""`whynan serve` as a process, and a client that can send it anything."""

import contextlib
import json
import queue
import subprocess
import threading

import grpc
from harness import WHYNAN
from wire import field

PATIENCE = 30


class Talker:
    """A process that is told lines, and answers with lines."""

    def __init__(self, command, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **options}
        self.process = subprocess.Popen(command, text=True, **pipes)
        self.heard = []
        self._lines = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            self.heard.append(line)
            self._lines.put(line)
        self._lines.put(None)

    def say(self, line):
        print(line, file=self.process.stdin, flush=True)

    def hear(self, text="", patience=PATIENCE):
        """The next line that holds `text`."""
        while (line := self._lines.get(timeout=patience)) is not None:
            if text in line:
                return line.strip()
        raise AssertionError(f"it ended without saying {text!r}: {self.heard}")

    def wait(self):
        self._reader.join(PATIENCE)
        return self.process.wait(PATIENCE)


@contextlib.contextmanager
def serving(*words, under=(), **options):
    server = Talker([*under, WHYNAN, "serve", "--port", "0", "--out", "dump", *words], **options)
    try:
        server.url = server.hear("listening on").split()[-1]
        yield server
    finally:
        server.process.kill()
        server.wait()


def metadata_event(text=b"{}"):
    return field(6, field(2, text))


def tensor_event(key=b"a:0:DebugIdentity", content=b"\0\0\0\0", tensor=None, **place):
    """Of a float32 scalar, or else of that TensorProto."""
    plugin = field(1, b"debugger") + field(2, json.dumps({"device": "/cpu:0", **place}).encode())
    value = field(7, key) + field(8, tensor or field(1, 1) + field(4, content)) + field(9, field(1, plugin))
    return field(5, field(1, value))


def channel_to(url):
    return grpc.insecure_channel(url.removeprefix("grpc://"), [("grpc.enable_http_proxy", 0)])


def send_events(url, *events):
    with channel_to(url) as channel:
        call = channel.stream_stream("/tensorflow.EventListener/SendEvents")
        return list(call(iter(events), timeout=PATIENCE))


def send_message(url, method, message):
    with channel_to(url) as channel:
        return channel.unary_unary(f"/tensorflow.EventListener/{method}")(message, timeout=PATIENCE)
