"""A call as Python source, for a reproducer. It mirrors adapters/torch/spelling.cc."""

from __future__ import annotations

import math
from typing import Any

import torch

from whynan._torch import schema


def to_python(func: Any, arguments: list[tuple[Any, str, Any]]) -> str:
    """A line with the names of the tensors, and then the call. Empty if there is no spelling."""
    names: list[str] = []

    def text_of(value: Any, role: str, name: str) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(text_of(item, role, f'{name}_{at}') for at, item in enumerate(value))}]"
        if not isinstance(value, torch.Tensor):
            return _literal(value)
        if role == schema.OUT or value._is_zerotensor():
            return f"torch.zeros({list(value.shape)}, dtype={value.dtype})"
        if role not in (schema.READ, schema.WRITTEN):
            raise TypeError(name)
        names.append(name)
        return name + ".conj()" * value.is_conj() + ".neg()" * value.is_neg()

    if func.namespace != "aten":
        return ""
    texts = []
    by_name = False
    try:
        for entry, role, value in arguments:
            if entry.kwarg_only and value is None:
                continue
            is_option = isinstance(value, int | float | str) and entry.name not in ("self", "from")
            by_name = by_name or entry.kwarg_only or is_option
            texts.append(f"{entry.name}=" * by_name + text_of(value, role, entry.name))
    except TypeError:
        return ""
    return f"{' '.join(names)} \ntorch.ops.{func}({', '.join(texts)})"


def _literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, complex):
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    if isinstance(value, torch.device):
        return "torch.device('cpu')"
    if value is None or isinstance(value, torch.Generator):
        return "None"
    if isinstance(value, int | float | str | torch.dtype | torch.layout | torch.memory_format):
        return ascii(value)
    raise TypeError(type(value))
