"""Has the processes that a `watch` block starts join its recording, as those below `whynan run` do."""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from whynan._core import recorder
from whynan._patches import Patches, never_throw
from whynan._stacks import is_library, outside_frames

if TYPE_CHECKING:
    from whynan._session import Session

_BOOT = os.path.join(os.path.dirname(__file__), "_boot")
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


def pass_on(session: Session, variables: dict[str, str]) -> None:
    session.on_import("multiprocessing.spawn", lambda: _watch_workers(session.patches, variables))
    session.on_import("subprocess", lambda: _watch_commands(session.patches, variables))


def _watch_workers(patches: Patches, variables: dict[str, str]) -> None:
    # A worker reads this before anything of the program's, and leaves alone a key that it does not know.
    spawn = sys.modules["multiprocessing.spawn"]
    patches.follow(spawn, "get_preparation_data", lambda data: data.update(whynan=_Joining(variables)))


def _watch_commands(patches: Patches, variables: dict[str, str]) -> None:
    def make(original: Any) -> Any:
        add = never_throw(partial(_add_variables, variables))

        def start(*args: Any, **options: Any) -> Any:
            if len(args) <= 2:  # so the environment is not among them
                add(options)
            return original(*args, **options)

        return start

    patches.replace(sys.modules["subprocess"].Popen, "__init__", make)


def _add_variables(variables: dict[str, str], options: dict[str, Any]) -> None:
    """Not for a library's helpers, nor where the program has chosen an environment of its own."""
    files = (frame.f_code.co_filename for frame in outside_frames())
    caller = next((file for file in files if file != sys.modules["subprocess"].__file__), None)
    given = os.environ if options.get("env") is None else options["env"]
    if caller is not None and not is_library(caller) and os.environ.keys() <= given.keys():
        path = os.pathsep.join(filter(None, [_BOOT, os.fsdecode(given.get("PYTHONPATH", ""))]))
        options["env"] = {**given, **_as_of_now(variables), "PYTHONPATH": path}
