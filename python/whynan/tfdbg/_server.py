from __future__ import annotations

import contextlib
import functools
import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from whynan import _core
from whynan._tensors import checked, to_array
from whynan._watch import Finding, _finding

_GRACE_SECONDS = 3


@dataclass(frozen=True)
class Breakpoint:
    """A client that waits, and the output of the debug op at which it does."""

    number: int
    client: int
    key: str
    value: Any


def show(text: str) -> None:
    # A closed pipe must not fail a client's run.
    with contextlib.suppress(OSError, ValueError):
        print(text, end="", flush=True)


def _tell(findings: list[Finding], quiet: bool, text: bytes, report: str | None) -> None:
    if report is not None:
        findings.extend(map(_finding, json.loads(report)["findings"]))
    if not quiet:
        show(text.decode(errors="replace"))


class DebugServer:
    """`whynan serve` in this process. It listens until `close`, or the end of a `with` block."""

    url: str
    """For a client's `debug_urls`."""
    findings: list[Finding]
    """In the order in which they came. A finding's `rank` is the number of its client."""

    @checked
    def __init__(
        self,
        out: str | os.PathLike[str],
        port: int = 0,
        host: str = "127.0.0.1",
        *,
        states: Mapping[str, str] | None = None,
        max_disk: int = 10 << 30,
        quiet: bool = False,
    ) -> None:
        from whynan.tfdbg._transport import Listener

        if not 0 <= port < 65536 or not host or not os.fspath(out):
            raise ValueError("a server needs a folder, a host, and a port from 0 to 65535")
        self.findings = []
        tell = functools.partial(_tell, self.findings, quiet)
        self._server = _core.Server(os.path.abspath(out), max_disk, tell, not quiet)
        # Before it listens, since TensorFlow may be waiting for it already.
        for key, state in (states or {}).items():
            self.set_state(key, state)
        self._listener = Listener(self._server, host, port)
        self.url = f"grpc://{self._listener.address}"

    @checked
    def set_state(self, key: str, state: str) -> None:
        """From each client's next run, the debug ops that match `key` are DISABLED, READ_ONLY or READ_WRITE.

        A key is node[:slot[:DebugOp]], and may hold a shell's wildcards.
        """
        if state not in _core.GateState.__members__:
            raise ValueError(f"state must be 'DISABLED', 'READ_ONLY' or 'READ_WRITE', not {state!r}")
        self._server.set_state(key, _core.GateState[state])

    def states(self) -> dict[str, str]:
        """Of each debug op that is known so far."""
        return {key.decode(errors="replace"): state.name for key, state in self._server.states().items()}

    def breakpoints(self, timeout: float = 0) -> list[Breakpoint]:
        """Where clients wait, the oldest first. If none does, this waits up to `timeout` seconds for one."""
        deadline = time.monotonic() + timeout
        waiting = self._server.waiting(0)
        while not waiting and (left := deadline - time.monotonic()) > 0:
            waiting = self._server.waiting(min(left, 0.1))  # in slices, so that Ctrl-C is heard
        return [
            Breakpoint(one.number, one.client, one.key.decode(errors="replace"), to_array(one.tensor))
            for one in waiting
        ]

    @checked
    def release(self, number: int | None = None) -> int:
        """Lets the client at this breakpoint go on, or by default all. Returns how many waited."""
        return self._server.release(number)

    def close(self) -> None:
        """Releases the waiting clients, and gives open runs a few seconds to end."""
        self._server.release_for_good()
        self._listener.stop(_GRACE_SECONDS)
        self._server.store_unclaimed_code()

    def __enter__(self) -> DebugServer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
