"""Marks each gradient and each update in the jaxpr that is being traced, with the values that describe it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from whynan._core import UpdateFamily
from whynan._jax.internals import jax, scopes_of
from whynan._jax.jaxprs import STEP, is_float
from whynan._steps import Settings


class Rule(NamedTuple):
    """An UpdateRule whose rate may be an array."""

    family: UpdateFamily = UpdateFamily.OTHER
    rate: Any = 0.0
    settings: Settings = (0, 0, 0, 0)


class Gradient(NamedTuple):
    """Its values are the loss, and the gradient of each weight."""

    key: int
    site: int


class Update(NamedTuple):
    """Its values are the weights before it and after it, their updates, their gradients, and the rates."""

    key: int
    site: int
    names: list[str]
    rules: list[Rule]
    rates: list[int | None]  # each weight's, as a place among the last values, unless its rule has a number
    has_gradients: bool  # without them, the rates follow the updates

    @property
    def arrays(self) -> int:
        """How many of the values are no rates."""
        return (4 if self.has_gradients else 3) * len(self.names)


_numbers = itertools.count()
_marks: dict[int, tuple[Gradient | Update, list[Any]]] = {}  # with the shapes of the values


def is_real(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and is_float(leaf.aval) and leaf.dtype.kind != "c" and leaf.size > 0


def key_of(weights: Sequence[Any]) -> int:
    """Nothing but their shapes is sure to be the same in a gradient and in the update by it."""
    return hash(tuple(weight.shape for weight in weights))


def mark(what: Gradient | Update, values: Sequence[Any]) -> None:
    """A value that is no tracer would become a constant of the program's jaxpr."""
    if all(isinstance(value, jax.core.Tracer) for value in values):
        number = next(_numbers)
        _marks[number] = what, [value.shape for value in values]
        with jax.named_scope(f"{STEP}{number}"):
            jax.lax.optimization_barrier(values)


def marks_in(jaxpr: Any) -> Iterator[tuple[Gradient | Update, list[Any]]]:
    """With their values. One in a loop, a branch or another function is left out."""
    for eqn in jaxpr.eqns:
        scopes = scopes_of(eqn.source_info) if eqn.primitive.name == "optimization_barrier" else ()
        is_transformed = any(scope.endswith(")") for scope in scopes)
        if scopes and scopes[-1].startswith(STEP) and not is_transformed:
            what, shapes = _marks[int(scopes[-1].removeprefix(STEP))]
            if shapes == [atom.aval.shape for atom in eqn.invars]:  # unlike those of a batched copy
                yield what, eqn.invars


def losses_in(jaxpr: Any) -> list[Any]:
    return [values[0] for what, values in marks_in(jaxpr) if isinstance(what, Gradient)]
