"""Finds the functions of extension modules that can reach a tensor's memory, and follows their calls."""

from __future__ import annotations

import _ctypes
import gc
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from whynan import _core
from whynan._core import recorder
from whynan._patches import Patches, as_whynan, never_throw
from whynan._stacks import outside_frames

# These take addresses to compare them, or for calls that are seen in other ways.
TRUSTED = ("torch", "triton", "whynan", "safetensors")
# As pybind11 writes a signature.
_TAKES_TENSORS = re.compile(r"(: |-> |\[)(torch\.|at::)Tensor\b")
# Code that unpacks a tensor is linked to libc10, which has this. Any other has to ask Python for the memory.
_SYMBOL = "_ZN3c1019UndefinedTensorImpl10_singletonE"
_COMPILED: tuple[str, ...] = ("builtin_function_or_method", "method_descriptor")
_COMPILED += ("cython_function_or_method", "nb_func", "nb_method")
_TOOLS = ("pybind11_", "nb_", "fused_cython_function")
_name_of = vars(type)["__name__"].__get__  # a metaclass may have a `__name__` of its own


class Extensions:
    def __init__(self, after_call: Callable[..., None]) -> None:
        self._after_call = after_call
        self._classes: set[int] = set()  # by id

    def install(self, patches: Patches) -> None:
        patches.replace(ExtensionFileLoader, "exec_module", self._loading)
        patches.callback(_core.stop_following_calls)
        _core.call_after_slots(as_whynan(lambda kind, *values: self._after_call(kind.__name__, *values)))
        patches.callback(_core.call_after_slots, None)
        # A module need not be in sys.modules, and a class that is written in C binds each method anew.
        held = gc.get_objects() if _has_linked_extension() else list(sys.modules.values())
        for module in held:
            if type(module) is ModuleType and isinstance(vars(module).get("__loader__"), ExtensionFileLoader):
                self._watch_module(module)
        for method in held:
            if type(method) is BuiltinFunctionType and id(type(method.__self__)) in self._classes:
                self._watch(method.__name__, method, True)

    def _loading(self, original: Any) -> Any:
        @never_throw
        def watch(module: Any) -> None:
            # Inductor's kernels are part of a compiled region.
            if not any(
                f.f_globals.get("__name__") == "torch._inductor.codecache" for f in outside_frames()[:1]
            ):
                self._watch_module(module)

        def exec_module(loader: Any, module: Any) -> None:
            original(loader, module)
            watch(module)

        return exec_module

    def _watch_module(self, module: Any, is_linked: bool = False) -> None:
        package = module.__name__.partition(".")[0] if type(module) is ModuleType else "whynan"
        if package in (*TRUSTED, "whynan_torch_adapter"):
            return
        if not is_linked and (is_linked := _finds(vars(module).get("__file__") or "", _SYMBOL)):
            self._watch_slots(module.__file__)
        for name, value in list(vars(module).items()):
            is_class = issubclass(type(value), type)
            if type(value) is ModuleType and value.__name__ == f"{module.__name__}.{name}":
                self._watch_module(value, is_linked)
            elif is_class or type(value).__name__ in _COMPILED:
                # It may also hold what it has imported.
                is_own = is_linked and str(getattr(value, "__module__", "")).partition(".")[0] == package
                self._watch_class(value, is_own) if is_class else self._watch(name, value, is_own)

    def _watch_slots(self, library: str) -> None:
        """Its classes need not be in its module, and their subclasses have copies of their slots."""
        start, end = _extent_of(library)
        for kind in _all_classes():
            if _is_of_binding_tool(kind):
                continue
            is_own, is_complete = _core.follow_slots(kind, start, end)
            if is_own:
                self._watch_class(kind, True)
            if not is_complete:
                what = f"the slots of {kind.__name__}, as extensions have too many; import fewer of them"
                recorder.unwatched(what, True)

    def _watch_class(self, kind: type, is_linked: bool) -> None:
        if is_linked:
            self._classes.add(id(kind))
        for name, value in list(vars(kind).items()):
            if issubclass(type(value), property):
                value = value.fset
            elif type(value).__name__ in ("instancemethod", "staticmethod"):
                value = value.__func__
            self._watch(name, value, is_linked)

    def _watch(self, name: str, function: Any, is_linked: bool) -> None:
        if type(function).__name__ in _COMPILED and (
            is_linked or _TAKES_TENSORS.search(function.__doc__ or "")
        ):
            _core.follow_calls(function, partial(self._after_call, name))


def _all_classes() -> list[type]:
    """Each comes after one of its bases."""
    classes: list[type] = [object]
    seen: set[int] = set()
    for kind in classes:
        subclasses: list[type] = type.__subclasses__(kind)
        for subclass in subclasses:
            if id(subclass) not in seen:
                seen.add(id(subclass))
                classes.append(subclass)
    return classes


def _is_of_binding_tool(kind: type) -> bool:
    """Their slots lead to functions that are followed, and a tool knows its classes by those slots."""
    names = _name_of(kind), _name_of(type(kind))
    return issubclass(kind, type) or names[0] in _COMPILED or any(n.startswith(_TOOLS) for n in names)


def _extent_of(library: str) -> tuple[int, int]:
    """Its first address, and the one after its last."""
    pattern = rb"^(\w+)-(\w+) [^/\n]*%b(?: \(deleted\))?$" % re.escape(os.fsencode(os.path.realpath(library)))
    with open("/proc/self/maps", "rb") as maps:
        parts = re.findall(pattern, maps.read(), re.MULTILINE)
    return int(parts[0][0], 16), int(parts[-1][1], 16)


def _finds(library: str, symbol: str) -> bool:
    """In a library that is loaded, or in one that it needs."""
    try:
        return bool(library and _ctypes.dlsym(_ctypes.dlopen(library, os.RTLD_NOLOAD), symbol))
    except OSError:
        return False


def _has_linked_extension() -> bool:
    with open("/proc/self/maps", "rb") as maps:
        files = set(map(os.fsdecode, re.findall(rb" r-xp [^/\n]*(/.*\.so)$", maps.read(), re.MULTILINE)))
    own = os.path.realpath(os.path.dirname(torch.__file__)) + os.sep
    return any(
        _finds(file, "PyInit_" + os.path.basename(file).partition(".")[0]) and _finds(file, _SYMBOL)
        for file in files
        if not file.startswith(own)
    )
