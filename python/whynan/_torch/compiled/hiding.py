"""Keeps Dynamo from compiling whynan's hooks, which would add graphs and break the program's."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

from whynan import _patches

# Nothing that these call is the program's.
_LEAVES = ("guarded", "__torch_dispatch__")
_FUNCTIONS = FunctionType, type(_patches.as_whynan(print))


def hide_from_dynamo() -> None:
    # Dynamo inlines the hook of a function that it traces, and then sees it do nothing.
    _patches.is_traced = torch.compiler.is_dynamo_compiling
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("whynan.")]
    for code in (code for module in modules for code in _code_in(module, module.__name__)):
        callees = _FrameAction.SKIP if code.co_name in _LEAVES else _FrameAction.DEFAULT
        set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.SKIP, callees))


def _code_in(holder: object, module: str) -> Iterator[CodeType]:
    if isinstance(holder, CodeType):
        yield holder
        parts = [constant for constant in holder.co_consts if isinstance(constant, CodeType)]
    else:
        values = [
            getattr(v, "__func__", v) if type(v) in (staticmethod, classmethod) else v
            for v in vars(holder).values()
        ]
        own = [v for v in values if issubclass(type(v), (*_FUNCTIONS, type)) and v.__module__ == module]
        parts = [getattr(v, "__wrapped__", v).__code__ if type(v) in _FUNCTIONS else v for v in own]
    for part in parts:
        yield from _code_in(part, module)
