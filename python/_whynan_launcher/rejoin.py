"""Readies whynan in a Python that runs below `whynan run` but may not have got its environment.

whynan.pth imports this in every Python that has whynan installed. Outside a run it only reads the names of
the process's ancestors.
"""

import os
import sys


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _variables_of(launcher: int) -> dict[str, str]:
    """A launcher keeps them in a file in its memory; see src/whynan/trace/descendants.h."""
    folder = f"/proc/{launcher}/fd"
    if os.stat(folder).st_uid != os.geteuid():
        return {}
    for number in sorted(os.listdir(folder), key=int):
        if os.readlink(f"{folder}/{number}").startswith("/memfd:whynan-variables"):
            entries = os.fsdecode(_read(f"{folder}/{number}")).split("\0")
            return dict(entry.split("=", 1) for entry in entries if "=" in entry)
    return {}


def _variables_of_run() -> dict[str, str]:
    if "WHYNAN_TRACE" in os.environ:
        return {name: text for name, text in os.environ.items() if name.startswith("WHYNAN_")}
    pid = os.getppid()
    try:
        while pid > 0:
            name, _, rest = _read(f"/proc/{pid}/stat").rpartition(b")")
            if name.endswith(b"(whynan") and "WHYNAN_TRACE" in (variables := _variables_of(pid)):
                return variables
            pid = int(rest.split()[1])
    except OSError:
        pass  # /proc may hide other users' processes
    return {}


def _join(variables: dict[str, str]) -> None:
    from importlib.machinery import SourceFileLoader

    # By path, since importing the package would load its C++ runtime too early.
    path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "whynan", "_boot", "sitecustomize.py")
    boot = type(sys)("whynan._boot")
    boot.__file__ = path
    SourceFileLoader(boot.__name__, path).exec_module(boot)
    boot.Start(variables).wait_for_imports()


# With the launcher's folder first on the path, its own sitecustomize is about to do this.
_has_path = sys.path[:1] == [os.environ.get("WHYNAN_PACKAGE", "") + "/_boot"]
if not _has_path and "whynan._imports" not in sys.modules and (_variables := _variables_of_run()):
    _join(_variables)
