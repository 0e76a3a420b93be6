"""gRPC on raw bytes, for both ends. What the bytes mean is in src/whynan/debug_ops."""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote

from whynan import _core

try:
    import grpc  # type: ignore[import-untyped]
except ImportError as error:
    raise ImportError("gRPC needs the grpcio package: pip install 'whynan[grpc]'") from error

_SERVICE = "tensorflow.EventListener"
_MAX_CALLS = 128
_LARGEST_MESSAGE = 64 << 20
_SERVER_OPTIONS = {
    "grpc.max_receive_message_length": _LARGEST_MESSAGE,
    "grpc.so_reuseport": 0,  # or two servers would share a port without a word
    # Finds a client whose machine is gone.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.keepalive_timeout_ms": 60_000,
    "grpc.http2.max_pings_without_data": 0,
}
_CLIENT_OPTIONS = {
    "grpc.max_receive_message_length": _LARGEST_MESSAGE,
    "grpc.min_reconnect_backoff_ms": 3_000,  # which is also how long connecting may take
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.use_local_subchannel_pool": 1,  # so that one call's failure is not held against the next
    "grpc.enable_retries": 0,  # or what was sent would be kept
    "grpc.enable_http_proxy": 0,
    # TensorFlow's server hangs up on more frequent pings.
    "grpc.keepalive_time_ms": 360_000,
    "grpc.keepalive_timeout_ms": 20_000,
}


class Call:
    """A client's call of SendEvents; see GrpcCall in grpc_sink.h."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._events: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(4)  # a slow server slows the program, and does not fill its memory
        self._replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._failure: str | None = None
        self._channel = grpc.insecure_channel(f"dns:///{address}", list(_CLIENT_OPTIONS.items()))
        call = self._channel.stream_stream(f"/{_SERVICE}/SendEvents")(self._outgoing())
        threading.Thread(target=self._read, args=[call], daemon=True).start()

    def send(self, event: bytes | None) -> None:
        """None ends the sending."""
        if self._failure is None:
            self._room.acquire()
        if self._failure is not None and event is not None:
            raise ConnectionError(f"grpc://{self._address}: {self._failure or 'the server ended the call'}")
        self._events.put(event)

    def receive(self) -> bytes | None:
        reply = self._replies.get()
        if reply is None:
            self._replies.put(None)
            if self._failure:
                raise ConnectionError(f"grpc://{self._address}: {self._failure}")
        return reply

    def close(self) -> None:
        self._channel.close()
        self._events.put(None)

    def _outgoing(self) -> Iterator[bytes]:
        for event in iter(self._events.get, None):
            self._room.release()
            yield event

    def _read(self, call: Iterator[bytes]) -> None:
        try:
            for reply in call:
                self._replies.put(reply)
            self._failure = ""
        except grpc.RpcError as error:
            self._failure = error.details() or error.code().name
        self._replies.put(None)
        self._room.release()


def _host_of(context: Any) -> str:
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0]


def _send_events(server: _core.Server, events: Iterator[bytes], context: Any) -> Iterator[bytes]:
    stream = _core.Stream(server, _host_of(context))
    if not context.add_callback(stream.cancel):
        stream.cancel()
    try:
        for event in events:
            if (reply := stream.receive(event)) is not None:
                yield reply
    except _core.Error as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except grpc.RpcError:
        return  # the client is gone
    finally:
        last = stream.finish()
    if last is not None:
        yield last


def _send_code(add: Callable[[str, bytes], None], message: bytes, context: Any) -> bytes:
    try:
        add(_host_of(context), message)
    except _core.Error as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    return b""


class Listener:
    def __init__(self, server: _core.Server, host: str, port: int) -> None:
        unary = grpc.unary_unary_rpc_method_handler
        methods = {
            "SendEvents": grpc.stream_stream_rpc_method_handler(functools.partial(_send_events, server)),
            "SendTracebacks": unary(functools.partial(_send_code, server.add_traceback)),
            "SendSourceFiles": unary(functools.partial(_send_code, server.add_source_files)),
        }
        self._threads = ThreadPoolExecutor(_MAX_CALLS, "whynan-serve")
        self._grpc = grpc.server(
            self._threads,
            [grpc.method_handlers_generic_handler(_SERVICE, methods)],
            options=list(_SERVER_OPTIONS.items()),
            maximum_concurrent_rpcs=_MAX_CALLS,
        )
        host = f"[{host}]" if ":" in host and not host.startswith("[") else host
        try:
            self.address = f"{host}:{self._grpc.add_insecure_port(f'{host}:{port}')}"
        except RuntimeError:
            raise OSError(
                f"cannot listen on {host}:{port}: the port is taken, or the address is not this machine's"
            ) from None
        self._grpc.start()

    def stop(self, grace: float) -> None:
        self._grpc.stop(grace).wait()
        self._threads.shutdown()
