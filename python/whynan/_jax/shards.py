"""Replays shard_map, and so pmap: each equation for every shard in turn, so that collectives can meet."""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from whynan._core import values
from whynan._jax.context import Context
from whynan._jax.jaxprs import CALLS, live_eqns, manual_axes, opened, stored
from whynan._jax.loops import joined, part_of
from whynan._jax.ops import place_of
from whynan._jax.slots import Slot, slot_of
from whynan._jax.walker import Iteration

if TYPE_CHECKING:
    from whynan._jax.interpreter import Interpreter

Shard = dict[str, int]  # its place along each axis of the mesh

_REDUCTIONS: dict[str, tuple[str, Any]] = {
    "psum": ("psum", np.add),
    "psum_invariant": ("psum", np.add),
    "pmax": ("max", np.maximum),
    "pmin": ("min", np.minimum),
}


def shard_map(
    replay: Interpreter, eqn: Any, operands: list[Slot], context: Context, at: Iteration
) -> list[Slot]:
    params = eqn.params
    mesh = _Mesh(replay, {axis: params["mesh"].shape[axis] for axis in manual_axes(eqn)})
    arguments = [
        [
            part_of(whole, mesh.block(shard, spec, whole.array.shape), context) if any(spec) else whole
            for whole, spec in zip(operands, params["in_specs"], strict=True)
        ]
        for shard in mesh.shards
    ]
    results = mesh.run(params["jaxpr"], arguments, context, at)
    wholes = []
    for index, (var, spec) in enumerate(zip(eqn.outvars, params["out_specs"], strict=True)):
        whole = np.zeros(stored(var.aval).shape, stored(var.aval).dtype)
        for shard, own in zip(mesh.shards, results, strict=True):
            whole[mesh.block(shard, spec, whole.shape)] = own[index].array
        wholes.append(joined(whole, [own[index] for own in results], context))
    return wholes


class _Mesh:
    def __init__(self, replay: Interpreter, sizes: dict[str, int]) -> None:
        self._replay = replay
        self._sizes = sizes
        places = itertools.product(*map(range, sizes.values()))
        self.shards = [dict(zip(sizes, place, strict=True)) for place in places]

    def block(self, shard: Shard, spec: Any, shape: tuple[int, ...]) -> tuple[slice, ...]:
        slices = []
        for size, axes in zip(shape, spec, strict=False):
            index, count = 0, 1
            for axis in axes if isinstance(axes, tuple) else [axes] if axes else []:
                index, count = index * self._sizes[axis] + shard[axis], count * self._sizes[axis]
            slices.append(slice(index * size // count, (index + 1) * size // count))
        return tuple(slices)

    def run(
        self, closed: Any, arguments: list[list[Slot]], context: Context, at: Iteration
    ) -> list[list[Slot]]:
        replay, jaxpr = self._replay, opened(closed)
        slots = [replay.bind(closed, own) for own in arguments]
        for eqn in live_eqns(jaxpr):
            operands = [replay.read(own, eqn.invars) for own in slots]
            for own, results in zip(slots, self._apply(eqn, operands, context.of(eqn), at), strict=True):
                own.update(zip(eqn.outvars, results, strict=True))
        return [replay.read(own, jaxpr.outvars) for own in slots]

    def _apply(
        self, eqn: Any, operands: list[list[Slot]], context: Context, at: Iteration
    ) -> list[list[Slot]]:
        name = eqn.primitive.name
        if name in CALLS:
            return self.run(eqn.params[CALLS[name]], operands, context, at)
        if name == "axis_index":
            return [[slot_of(np.int32(shard[eqn.params["axis_name"]]))] for shard in self.shards]
        if name in _REDUCTIONS and not eqn.params.get("axis_index_groups"):
            return [self._reduce(eqn, shard, operands, context) for shard in self.shards]
        results = [self._replay.apply(eqn, operands[0], context, at)]
        with self._replay.training.in_step():
            return results + [self._replay.apply(eqn, own, context, at) for own in operands[1:]]

    def _reduce(self, eqn: Any, shard: Shard, operands: list[list[Slot]], context: Context) -> list[Slot]:
        name, combine = _REDUCTIONS[eqn.primitive.name]
        others = [axis for axis in self._sizes if axis not in eqn.params["axes"]]
        group = [
            own
            for peer, own in zip(self.shards, operands, strict=True)
            if all(peer[axis] == shard[axis] for axis in others)
        ]
        results = []
        for terms in zip(*group, strict=True):
            with np.errstate(all="ignore"):
                results.append(slot_of(functools.reduce(combine, [term.array for term in terms])))
            values.observe(
                place_of(name, context, ()), [term.value for term in terms], [results[-1].value], None
            )
        return results
