"""Tells the recorder which entry of which file Keras is loading."""

from __future__ import annotations

import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from whynan import _core
from whynan._imports import KERAS_FILES
from whynan._patches import Patches, never_throw
from whynan._stacks import printable

if TYPE_CHECKING:
    from whynan._session import Session


class _Loading(threading.local):
    file = ""


_loading = _Loading()


def name_keras_entries(session: Session) -> None:
    session.on_import(KERAS_FILES, lambda: _attach(session.patches))


def _attach(patches: Patches) -> None:
    module = sys.modules[KERAS_FILES]
    for name, position in ("load_model", 0), ("load_weights_only", 1):
        if hasattr(module, name):
            patches.replace(module, name, lambda original, at=position: _naming_file(original, at))  # type: ignore[misc]
    if hasattr(store := getattr(module, "H5IOStore", None), "__getitem__"):
        patches.replace(store, "__getitem__", _naming_entry)


def _naming_file(original: Any, position: int) -> Any:
    def load(*args: Any, **kwargs: Any) -> Any:
        path = args[position] if len(args) > position else kwargs.get("filepath")
        _loading.file = printable(str(path)) if isinstance(path, str | os.PathLike) else ""
        try:
            return original(*args, **kwargs)
        finally:
            _loading.file = ""
            _core.reading_entry("", "", ())

    return load


def _naming_entry(original: Any) -> Any:
    @never_throw
    def note(store: Any, key: Any, array: Any) -> None:
        group = getattr(getattr(store, "_h5_entry_group", None), "name", "")
        _core.reading_entry(
            _loading.file, printable(f"{group}/{key}".lstrip("/")), getattr(array, "shape", ())
        )

    def read(store: Any, key: Any) -> Any:
        array = original(store, key)
        note(store, key, array)
        return array

    return read
