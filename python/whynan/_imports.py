"""Runs a callback once a module has been imported, without importing it.

`whynan run` loads this file before the rest of the package, so it imports none of that.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # `typing` would be one more module that hides a file of the program's
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Packages to take from the given file, wherever else the path may have them.
locations: dict[str, str] = {}
TRAINER_MODULES = {
    "transformers": "transformers.trainer_callback",
    "lightning": "lightning.pytorch.loops.training_epoch_loop",
    "pytorch_lightning": "pytorch_lightning.loops.training_epoch_loop",
    "keras": "keras.src.callbacks.callback_list",
    "accelerate": "accelerate.accelerator",
}
KERAS_FILES = "keras.src.saving.saving_lib"
# A module that imports its framework is half run when whynan attaches to that. So it is
# awaited from the start.
_waiting: dict[str, list[Callable[[], None]]] = {
    name: [] for name in ("safetensors.torch", "keras", "optax", KERAS_FILES, *TRAINER_MODULES.values())
}
_searching: set[str] = set()
_loading: set[str] = set()


def when_imported(name: str, callback: Callable[[], None]) -> None:
    if name in sys.modules and name not in _loading:
        callback()
        return
    _waiting.setdefault(name, []).append(callback)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def hide_finder(as_whynan: Callable[[Any], Any]) -> None:
    """Every import calls the finder, and a debugger must not step into it."""
    _Finder.find_spec = staticmethod(as_whynan(_Finder.find_spec))  # type: ignore[method-assign]


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting or name in _searching:
            return None
        import importlib.util

        _searching.add(name)
        try:
            if name in locations:
                spec = importlib.util.spec_from_file_location(name, locations[name])
            else:
                spec = importlib.util.find_spec(name)
        finally:
            _searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for the real loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._loader)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        _loading.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            _loading.discard(name)
        for callback in _waiting.pop(name, ()):
            callback()
