"""Has the processes that a `watch` block starts join its recording, and notes those that no recording can."""

from __future__ import annotations

import contextlib
import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from whynan._core import Descendants, libraries, recorder
from whynan._lookout import VARIABLE, Lookout
from whynan._patches import Patches, as_program, never_throw
from whynan._stacks import is_library, outside_frames, printable

if TYPE_CHECKING:
    from whynan._session import Session

_BOOT = os.path.join(os.path.dirname(__file__), "_boot")
_ENV_OF_POPEN = 11  # its place among the arguments
_STARTING = ("subprocess", "multiprocessing.util")
_HAVE_HELPERS = ("torch._inductor.", "multiprocessing.forkserver")
PARENT_SEQUENCE = "WHYNAN_PARENT_SEQUENCE"


def _as_of_now(variables: dict[str, str]) -> dict[str, str]:
    return {**variables, PARENT_SEQUENCE: str(recorder.sequence())}


class _Joining:
    """Unpickling it readies whynan, in a process that need not have that on its path."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._variables = _as_of_now(variables)

    def __reduce__(self) -> tuple[Any, ...]:
        import runpy

        return runpy.run_path, (
            os.path.join(_BOOT, "sitecustomize.py"),
            {"VARIABLES": self._variables},
            "spawned",
        )


def watch_commands(session: Session, variables: dict[str, str] | None) -> None:
    """`variables` is None below `whynan run`, which every Python finds by itself."""
    patches = session.patches
    lookout = None
    if variables is not None and not session.is_whole_process:
        lookout = Lookout(patches)
        variables = {**variables, VARIABLE: lookout.file}
        session.settle_hooks.append(lookout.report)
        # Pools such as loky's start their workers by this.
        expect = lookout.expect_process
        session.on_import(
            "_posixsubprocess",
            lambda: patches.precede(sys.modules["_posixsubprocess"], "fork_exec", lambda *_: expect()),
        )
    if variables is not None and VARIABLE in variables:
        _excuse_helpers(session, variables[VARIABLE])
    commands = _Commands(variables, lookout)
    patches.replace(os, "system", commands.through_shell)
    patches.replace(os, "execv", commands.without_environment)
    for name in "execve", "posix_spawn", "posix_spawnp":
        patches.replace(os, name, partial(commands.starting, "argv", 2))
    popen = partial(commands.starting, "args", _ENV_OF_POPEN)
    session.on_import(
        "subprocess", lambda: patches.replace(sys.modules["subprocess"].Popen, "__init__", popen)
    )
    if variables is not None and "WHYNAN_TRACE" not in os.environ:
        session.on_import("multiprocessing.spawn", lambda: _watch_workers(patches, variables))


def _excuse_helpers(session: Session, file: str) -> None:
    """These load a framework, and run none of the program's ops."""

    def excuse(pid: int) -> None:
        starters = (str(frame.f_globals.get("__name__")) for frame in outside_frames())
        if next((name for name in starters if name not in _STARTING), "").startswith(_HAVE_HELPERS):
            Descendants.excuse(file, pid)

    def executing(original: Any) -> Any:
        def execute(process: Any, *args: Any, **options: Any) -> None:
            original(process, *args, **options)
            never_throw(excuse)(process.pid)

        return execute

    patches, modules = session.patches, sys.modules
    session.on_import(
        "subprocess", lambda: patches.replace(modules["subprocess"].Popen, "_execute_child", executing)
    )
    session.on_import(
        "multiprocessing.util",
        lambda: patches.follow(modules["multiprocessing.util"], "spawnv_passfds", excuse),
    )


def _watch_workers(patches: Patches, variables: dict[str, str]) -> None:
    # A worker reads this before anything of the program's, and leaves alone a key that it does not know.
    spawn = sys.modules["multiprocessing.spawn"]
    patches.follow(spawn, "get_preparation_data", lambda data: data.update(whynan=_Joining(variables)))


class _Commands:
    """Arguments of the wrong kind are left for the original to refuse."""

    def __init__(self, variables: dict[str, str] | None, lookout: Lookout | None) -> None:
        self._variables = variables
        self._lookout = lookout

    def starting(self, words_name: str, place: int, original: Any) -> Any:
        """For a function whose second argument is the command, and which has the environment at `place`."""

        def start(*args: Any, **options: Any) -> Any:
            given: dict[object, Any] = dict([*enumerate(args), *options.items()])
            key = place if place in given else "env"
            added = self._prepare(given.get(1, given.get(words_name)), given.get(key), options)
            if added is not None and key == place:
                args = *args[:place], added, *args[place + 1 :]
            elif added is not None:
                options["env"] = added
            return original(*args, **options)

        return start

    def without_environment(self, original: Any) -> Any:
        def execv(*args: Any, **options: Any) -> Any:
            added = self._prepare(args[1], None, {}) if len(args) == 2 else None
            return (
                original(*args, **options)
                if added is None
                else as_program(os.execve)(args[0], args[1], added)
            )

        return execv

    def through_shell(self, original: Any) -> Any:
        def system(*args: Any, **options: Any) -> Any:
            given = [*args, *options.values()]
            added = self._prepare(given[0], None, {"shell": True}) if len(given) == 1 else None
            if added is None:
                return original(*args, **options)
            # The process's own environment is shared with its other threads.
            new = (
                f"{name}={text}".replace("'", r"'\''") for name, text in added.items() - os.environ.items()
            )
            return original("".join(f"export '{entry}'; " for entry in new) + os.fsdecode(given[0]))

        return system

    def _prepare(self, words: Any, environment: Any, options: dict[str, Any]) -> dict[str, str] | None:
        """Notes a command that cannot be watched. Gives its environment, if that needs our variables."""
        if self._lookout is not None:
            self._lookout.expect_process()
        try:
            if not isinstance(words, list | tuple):  # an iterator must be left for the original
                words = [words] if isinstance(words, str | bytes | os.PathLike) else []
            words = ["sh", "-c"] * bool(options.get("shell")) + [
                printable(os.fsdecode(word)) for word in words
            ]
            folder = printable(os.fsdecode(options.get("cwd") or "."))
            entries = (os.environ if environment is None else environment).items()
            given = {os.fsdecode(name): os.fsdecode(text) for name, text in entries}
        except (TypeError, AttributeError, ValueError):
            return None
        _note_gap(words, folder)
        if self._variables is None or "WHYNAN_TRACE" in given or _is_for_library():
            return None
        path = os.pathsep.join(filter(None, [_BOOT, given.get("PYTHONPATH")]))
        return {**given, **_as_of_now(self._variables), "PYTHONPATH": path}


@never_throw
def _note_gap(words: list[str], folder: str) -> None:
    if gap := libraries.gap_in_command(words, folder):
        recorder.unwatched(gap, True)


def _is_for_library() -> bool:
    """Such as a compiler's helpers. The standard library starts what its caller asks for."""
    for frame in outside_frames():
        if not is_library(frame.f_code.co_filename):
            return False
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in sys.stdlib_module_names:
            return True
    return False


def note_failures(folder: Path) -> None:
    """A child that cannot load whynan leaves a line of text, which otherwise `whynan run` reads."""
    with contextlib.suppress(OSError):
        for line in (folder / "unwatched.txt").read_text(errors="replace").splitlines():
            recorder.unwatched(line, True)
