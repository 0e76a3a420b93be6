"""Ranks the modules of a quantised PyTorch model against its original."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from whynan import _core
from whynan._load import ModuleError


@dataclass(frozen=True)
class Ranking:
    """Errors are those of the model's result, relative to the original's."""

    error: float
    modules: list[ModuleError]  # the worst first, each with only that one quantised
    keep: list[str]  # the fewest to leave as they were
    error_after: float


def rank_quantised(original: Any, quantised: Any, /, *args: Any, **kwargs: Any) -> Ranking:
    """Runs `original(*args, **kwargs)` once for each module that differs, with that one in its place."""
    import torch

    names = list(_differing(original, quantised, ""))
    if not names:
        raise ValueError("the two models are the same: pass a copy from before it was quantised")

    def result_with(narrow: Sequence[str]) -> Any:
        with _borrowing(original, quantised, narrow) as model:
            leaves = torch.utils._pytree.tree_leaves(model(*args, **kwargs))
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
                return leaf.float()
        raise ValueError("the model returns no tensor of floats")

    with torch.no_grad(), _evaluating(original), _evaluating(quantised):
        reference = result_with([])
        is_finite = reference.isfinite()

        def error_with(places: list[int]) -> float:
            result = result_with([names[place] for place in places])
            error = float((result - reference)[is_finite].norm() / reference[is_finite].norm())
            return math.inf if math.isnan(error) else error

        found = _core.rank_by_error(len(names), error_with)
    errors = found.errors
    modules = [ModuleError(names[place], "forward", errors[place]) for place in found.order]
    return Ranking(found.error, modules, [module.name for module in modules[: found.kept]], found.error_after)


def _differing(original: Any, quantised: Any, name: str) -> Iterator[str]:
    """The outermost modules whose class or own tensors differ."""
    tensors, others = ({**module._parameters, **module._buffers} for module in (original, quantised))
    if (
        type(original) is not type(quantised)
        or original._modules.keys() != quantised._modules.keys()
        or tensors.keys() != others.keys()
        or not all(_is_same(tensor, others[key]) for key, tensor in tensors.items())
    ):
        yield name
        return
    for key, child in original.named_children():
        yield from _differing(child, quantised._modules[key], f"{name}.{key}".lstrip("."))


def _is_same(tensor: Any, other: Any) -> bool:
    if tensor is None or type(tensor) is not type(other):
        return tensor is other
    return tensor.dtype == other.dtype and bool(tensor.equal(other.to(tensor.device)))


@contextlib.contextmanager
def _borrowing(original: Any, quantised: Any, names: Sequence[str]) -> Iterator[Any]:
    """Gives the original, with those modules taken from the other."""
    with contextlib.ExitStack() as undo:
        for name in filter(None, names):
            parent, _, key = name.rpartition(".")
            children = original.get_submodule(parent)._modules
            undo.callback(children.__setitem__, key, children[key])
            children[key] = quantised.get_submodule(name)
        yield quantised if "" in names else original


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode
