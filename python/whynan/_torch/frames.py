"""What torch's own frames say: the running module, and whether an optimizer or a loader runs."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

from whynan._core import LibraryRole, Role, Runtime
from whynan._stacks import has_role, is_library

MODULE_CALL: CodeType = torch.nn.Module._wrapped_call_impl.__code__
_ENGINE = torch.autograd.graph._engine_run_backward.__code__
_FORMATTERS = (torch.Tensor.__format__.__code__, torch.Tensor.__array__.__code__)
_TORCH = os.path.dirname(torch.__file__) + os.sep
# Python's operators that torch writes in Python. The user's line says more than theirs.
_OPERATORS = {"wrapped", "__rdiv__", "__rsub__", "__rpow__", "__rmod__", "__floordiv__", "__rfloordiv__"}
COMPILED = "_orig_mod"  # the module inside the one that torch.compile returns
STEP_WRAPPER: CodeType = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def _closures_in(frames: list[FrameType]) -> list[CodeType | None]:
    """The code of what was passed to an optimizer's step, which runs the model again."""
    calls = [frame.f_locals for frame in frames if frame.f_code is STEP_WRAPPER]
    arguments = (given for call in calls for given in (*call["args"][1:], *call["kwargs"].values()))
    return [_code_of(argument) for argument in arguments if callable(argument)]


def _code_of(function: Any) -> CodeType | None:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


class TorchFrames:
    kind = Runtime.TORCH

    def __init__(self) -> None:
        # By id, since a module may define its own equality.
        self._names: dict[int, tuple[weakref.ref[torch.nn.Module], str, str]] = {}
        self._roots: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self.root_hooks: list[
            Callable[[torch.nn.Module], None]
        ] = []  # for a root that is met for the first time
        # For each new stack, with the frames of its modules' calls, outermost first.
        self.call_hooks: list[Callable[[list[FrameType]], None]] = []

    def roots(self) -> list[torch.nn.Module]:
        """The outermost modules that have run and are still alive."""
        return list(self._roots.values())

    def label_of(self, root: torch.nn.Module) -> str:
        """The program's variable for it, or else its class."""
        return self._known_name(root)

    def module_in(self, frame: FrameType) -> Any:
        return frame.f_locals.get("self") if frame.f_code is MODULE_CALL else None

    def is_plumbing(self, code: CodeType) -> bool:
        if code in _FORMATTERS or (code.co_name in _OPERATORS and code.co_filename == _TORCH + "_tensor.py"):
            return True
        return code.co_filename == MODULE_CALL.co_filename and code.co_name in (
            "_wrapped_call_impl",
            "_call_impl",
            "inner",
        )

    def name_of(self, frames: list[FrameType]) -> str:
        modules = [module for frame in frames if (module := self.module_in(frame)) is not None]
        if not modules:
            return ""
        for hook in self.call_hooks:
            hook([frame for frame in reversed(frames) if frame.f_code is MODULE_CALL])
        if not self._known_name(modules[-1]) or not self._known_name(modules[0]):
            self._learn(modules[-1], frames)
        return next(name for module in modules if (name := self._known_name(module)))

    def path_of(self, frames: list[FrameType]) -> str:
        """After `name_of`: the same, but empty for an outermost module."""
        modules = (module for frame in frames if (module := self.module_in(frame)) is not None)
        return next((self._names[id(module)][2] for module in modules if self._known_name(module)), "")

    def meet(self, module: torch.nn.Module, frames: list[FrameType]) -> None:
        """A module that runs with no frame of its own."""
        if not self._known_name(module):
            self._learn(module, frames)

    def role_of(self, frames: list[FrameType]) -> Role:
        if not frames or frames[0].f_code is _ENGINE:
            return Role.ENGINE
        closures = _closures_in(frames)
        for frame in frames:
            code = frame.f_code
            if code is MODULE_CALL or code in closures:
                break
            if has_role(LibraryRole.OPTIMIZER, code.co_filename, code.co_name):
                return Role.OPTIMIZER
            if has_role(LibraryRole.LOADER, code.co_filename, code.co_name):
                return Role.LOADING
        return Role.PLAIN

    def _known_name(self, module: torch.nn.Module) -> str:
        reference, name, _ = self._names.get(id(module), (lambda: None, "", ""))
        return name if reference() is module else ""

    def _learn(self, outermost: torch.nn.Module, frames: list[FrameType]) -> None:
        # A container that is never called, such as a ModuleDict, shows only as a variable of the program's.
        # Locals are left alone: reading them would keep their tensors alive.
        scopes = {id(f.f_globals): f.f_globals for f in frames if not is_library(f.f_code.co_filename)}
        holders = [
            (sum(1 for _ in value.modules()), variable, value)
            for scope in scopes.values()
            for variable, value in list(scope.items())
            if issubclass(type(value), torch.nn.Module) and any(part is outermost for part in value.modules())
        ]
        kind = type(outermost._modules.get(COMPILED, outermost))
        _, label, root = max(holders, key=lambda holder: holder[0], default=(0, kind.__name__, outermost))
        is_new = id(root) not in self._roots
        self._roots[id(root)] = root
        for name, module in root.named_modules():
            path = ".".join(part for part in name.split(".") if part != COMPILED)
            self._names[id(module)] = (weakref.ref(module), path or label, path)
        for hook in self.root_hooks if is_new else ():
            hook(root)
