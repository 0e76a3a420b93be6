"""Finds the folders that packages are installed in. All code there is a library's."""

from __future__ import annotations

import os
import site
import sys
from collections.abc import Iterator

_examined: set[str] = set()


def new_installations() -> Iterator[str]:
    """Those on the import path that no earlier call has given."""
    for entry in list(sys.path):
        if isinstance(entry, str) and entry not in _examined:
            _examined.add(entry)
            if _is_installation(folder := os.path.abspath(entry)):
                yield folder


def _is_installation(folder: str) -> bool:
    if folder in map(os.path.abspath, [*site.getsitepackages(), site.getusersitepackages()]):
        return True
    try:
        script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
        if any(own.startswith(folder + os.sep) for own in (os.path.abspath(script), os.getcwd() + os.sep)):
            return False
        # Some bundlers leave out what an installer writes, and put the packages in such a folder.
        given = map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        is_bundle = os.path.basename(folder) == "site-packages" and folder in given
        return is_bundle or any(name.endswith(".dist-info") for name in os.listdir(folder))
    except OSError:
        return False
