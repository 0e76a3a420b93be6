"""The terminal of `whynan serve`. The options were parsed by src/whynan/cli/serve.cc."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import sys
import threading

from whynan.tfdbg._server import DebugServer, show

_STATES = {"watch": "READ_ONLY", "break": "READ_WRITE", "disable": "DISABLED"}
_HELP = "the commands are: watch KEY, break KEY, disable KEY, continue [NUMBER], list, quit"


def _obey(server: DebugServer, line: str) -> str:
    """Returns the answer. Raises ValueError."""
    match line.split():
        case [command, key] if command in _STATES:
            server.set_state(key, _STATES[command])
            return f"{key} is {_STATES[command]} from the next run on"
        case ["continue" | "c"]:
            return f"released {server.release()}"
        case ["continue" | "c", number] if number.isdecimal():
            return f"released {server.release(int(number))}"
        case ["list"]:
            states, waiting = server.states(), server.breakpoints()
            rows = [f"\n  {state:<10}  {key}" for key, state in states.items()]
            rows += [
                f"\n  breakpoint {one.number}: client {one.client} waits at {one.key}" for one in waiting
            ]
            return f"{len(states)} known, {len(waiting)} waiting{''.join(rows)}"
    raise ValueError(_HELP)


def _read_commands(server: DebugServer) -> None:
    """The end of the input is not the end of the server."""
    # Unbuffered, since an interpreter cannot exit while a thread holds a buffer's lock.
    with contextlib.suppress(OSError), open(0, "rb", buffering=0, closefd=False) as lines:
        for line in filter(None, (raw.decode(errors="replace").strip() for raw in lines)):
            if line == "quit":
                return os.kill(os.getpid(), signal.SIGTERM)
            try:
                show(f"whynan: {_obey(server, line)}\n")
            except ValueError as error:
                show(f"whynan: {error}\n")


def main(out: str, host: str, port: str, max_disk: str, *commands: str) -> int:
    # Whichever thread gets a signal, the main one wakes.
    awoken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # in the background, reading would stop the process
    states = {key: _STATES[command] for command, key in (line.split(" ", 1) for line in commands)}
    try:
        with DebugServer(out, int(port), host, states=states, max_disk=int(max_disk)) as server:
            show(f"whynan: listening on {server.url}\n")
            if sys.stdin is not None:
                threading.Thread(target=_read_commands, args=[server], daemon=True).start()
            os.read(awoken, 1)
    except (ImportError, OSError, ValueError) as error:
        print(f"whynan: {error}", file=sys.stderr)
        return 2
    show(f"whynan: stopped; for the verdict: whynan explain {shlex.quote(out)}\n")
    return 0
