"""Computes the picked elements of a call's gradients and updates again, so that the call stays as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from whynan._core import recorder
from whynan._jax.internals import core, jax, own_work
from whynan._jax.jaxprs import PRINTS, all_eqns, is_key
from whynan._patches import is_interruption
from whynan._steps import picks_of


def picks_on_device(array: Any, parameters: int) -> Any:
    flat = jax.numpy.ravel(array)
    return jax.lax.slice(flat, [0], [flat.size], [picks_of(flat.size, parameters)[1]])


class Sampler:
    """`wanted` has values of the jaxpr, each with the number of parameters that it is one of."""

    def __init__(self, jaxpr: Any, consts: Any, inputs: list[int], wanted: list[tuple[Any, int]]) -> None:
        self._counts = [count for _, count in wanted]
        results = [atom for atom, _ in wanted]
        needed = {atom for atom in results if isinstance(atom, core.Var)}
        eqns = []
        for eqn in reversed(jaxpr.eqns):
            if not needed.isdisjoint(eqn.outvars):
                needed.update(atom for atom in eqn.invars if isinstance(atom, core.Var))
                eqns.append(eqn)
        given = [jaxpr.invars[index] for index in inputs]
        names = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
        part = jaxpr.replace(invars=given, eqns=eqns[::-1], outvars=results, effects=set(), debug_info=names)
        self._closed = core.ClosedJaxpr(part, consts)
        self._avals = [var.aval for var in given]
        self._compiled: Callable[..., Any] | None = None
        # Another process would have to sample the same calls, or a collective would hang.
        self.can_sample = (
            needed.isdisjoint(set(jaxpr.invars) - set(given))
            and not any(map(_has_effect, all_eqns(part)))
            and jax.process_count() == 1
        )

    def take(self, inputs: Sequence[Any]) -> list[Any] | None:
        """Each in its own type, since XLA may skip a rounding that a wider type follows."""
        if not self.can_sample or any(isinstance(a, jax.Array) and a.is_deleted() for a in inputs):
            return None
        try:
            with own_work():
                self._compiled = self._compiled or jax.jit(self._picks)
                return [np.asarray(part, np.float64) for part in jax.device_get(self._compiled(*inputs))]
        except Exception as error:
            if is_interruption(error):
                raise
            self.can_sample = False
            recorder.unwatched(f"the size of a JAX function's updates ({type(error).__name__})", False)
            return None

    def _picks(self, *inputs: Any) -> list[Any]:
        results = core.jaxpr_as_fun(self._closed)(*map(_as_given, inputs, self._avals))
        return list(map(picks_on_device, results, self._counts))


def _has_effect(eqn: Any) -> bool:
    return bool(eqn.effects) or eqn.primitive.name in PRINTS or "callback" in eqn.primitive.name


def _as_given(array: Any, aval: Any) -> Any:
    """A copy of a random key is some integers."""
    if not is_key(aval) or is_key(array):
        return array
    kinds = []
    jax.eval_shape(lambda key: kinds.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), aval.dtype))
    return jax.random.wrap_key_data(array, impl=kinds[0])
