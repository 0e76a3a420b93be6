"""What it takes to follow the rounding of a call, from its jaxpr alone. A unit of work is about 5 µs."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from whynan._jax.internals import ShapedArray, core
from whynan._jax.jaxprs import (
    CALLS,
    PRINTS,
    is_float,
    is_jax_function,
    is_key,
    last_reads,
    live_eqns,
    opened,
    stored,
)
from whynan._jax.loops import calls_host
from whynan._jax.numpy_forms import has_numpy_form
from whynan._jax.walker import IDENTITIES, CannotReplay

CALL = 40  # to find a call's lines and arrays
OP = 16  # to run an op, hand it to the shadow, and run it wider
NEW_OP = 30  # to find the lines of an op, the first time
_COMPILE = 5000
_COMPILE_SAMPLER = 30_000
_ELEMENTS_PER_UNIT = 2048
_PRODUCTS_PER_UNIT = {"dot_general": 30_000, "conv_general_dilated": 2000}
# The program's own call is taken to be this many times as fast as its replay, besides its dispatch.
_SPEED_OF_XLA = 200
_DISPATCH = 2
BYTES_OF_OP = 2000  # in the shadow's graph


@dataclass
class Cost:
    ops: int = 0
    work: int = 0
    peak_bytes: int = 0
    draws: bool = False  # random numbers
    compiles: dict[Hashable, int] = field(default_factory=dict)  # the work for each distinct op

    @property
    def unwatched_work(self) -> int:
        return _DISPATCH + self.work // _SPEED_OF_XLA

    def add(self, inner: Cost, times: int) -> None:
        self.ops += inner.ops * times
        self.work += inner.work * times
        self.draws |= inner.draws
        self.compiles.update(inner.compiles)


def draws_numbers(jaxpr: Any) -> bool:
    """Whether it is one of JAX's samplers, whose results are exact as they are."""
    return is_jax_function(jaxpr) and any(_holds_keys(var.aval) for var in jaxpr.invars)


def is_sampler(eqn: Any) -> bool:
    return eqn.primitive.name == "jit" and draws_numbers(opened(eqn.params["jaxpr"]))


def _holds_keys(aval: Any) -> bool:
    return isinstance(aval, ShapedArray) and is_key(aval)


def _bytes_of(atom: Any) -> int:
    if not isinstance(atom.aval, ShapedArray):
        raise CannotReplay(f"a value of type {atom.aval}")
    aval = stored(atom.aval)
    return int(aval.size * aval.dtype.itemsize)


def work_of(eqn: Any) -> int:
    """Of one that is not entered."""
    elements = sum(atom.aval.size for atom in (*eqn.invars, *eqn.outvars))
    work: int = OP + elements // _ELEMENTS_PER_UNIT
    if speed := _PRODUCTS_PER_UNIT.get(eqn.primitive.name):
        numbers = eqn.params["dimension_numbers"]
        shape = eqn.invars[1].aval.shape
        axes = numbers[0][1] if eqn.primitive.name == "dot_general" else numbers.rhs_spec[1:]
        work += eqn.outvars[0].aval.size * math.prod(shape[axis] for axis in axes) // speed
    return work


def _entered(eqn: Any) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    if name in CALLS and not is_sampler(eqn):
        return [params[CALLS[name]]]
    if name == "while":
        return [params["cond_jaxpr"], params["body_jaxpr"]]
    if name == "custom_linear_solve":
        return [params["jaxprs"].solve]
    return list(params["branches"]) if name == "cond" else [params["jaxpr"]] if name == "scan" else []


def _add_op(cost: Cost, eqn: Any) -> None:
    name = eqn.primitive.name
    if name in IDENTITIES or name in PRINTS or not eqn.outvars:
        return
    if name in ("shard_map", "pallas_call") or calls_host(eqn):
        raise CannotReplay(name)
    cost.ops += 1
    cost.work += work_of(eqn)
    if not has_numpy_form(eqn):
        avals = tuple(atom.aval for atom in (*eqn.invars, *eqn.outvars))
        if is_sampler(eqn) or name.startswith(("random_", "threefry")):
            cost.draws = True
            is_cheap = name in ("random_wrap", "random_unwrap")
            cost.compiles[name, avals] = _COMPILE if is_cheap else _COMPILE_SAMPLER
        else:  # also in a wider type
            cost.compiles[name, avals] = _COMPILE * (2 if any(map(is_float, avals)) else 1)


def cost_of(closed: Any) -> Cost:
    """A `while_loop` counts as one iteration. It raises CannotReplay."""
    jaxpr = opened(closed)
    live = sum(map(_bytes_of, (*jaxpr.constvars, *jaxpr.invars)))
    cost = Cost(peak_bytes=live)
    for eqn, dead in zip(live_eqns(jaxpr), last_reads(jaxpr), strict=True):
        live += sum(map(_bytes_of, eqn.outvars))
        cost.peak_bytes = max(cost.peak_bytes, live)
        inner = [cost_of(each) for each in _entered(eqn)]
        times = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        given = sum(_bytes_of(atom) for atom in eqn.invars if isinstance(atom, core.Var)) if inner else 0
        for each in inner:
            cost.add(each, times)
            cost.peak_bytes = max(cost.peak_bytes, live + each.peak_bytes - given)
        if not inner:
            _add_op(cost, eqn)
        elif eqn.primitive.name == "scan":
            cost.add(Cost(ops=1, work=OP), times)  # for its rows
        live -= sum(map(_bytes_of, dead))
    return cost
