"""Makes a jaxpr also return the values whose harm could vanish before its outputs."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from whynan._jax import internals
from whynan._jax.internals import UNSPECIFIED, ShapedArray, closed_call_p, core, equation, jax, scan_counts
from whynan._jax.jaxprs import (
    CALLS,
    LOSS,
    PRINTS,
    all_eqns,
    dtype_code,
    inner_jaxprs,
    is_float,
    is_jax_function,
    live_eqns,
    manual_axes,
    mark_of,
    opened,
)
from whynan._jax.ops import neutral_name
from whynan._planner import Facts, Planner

# For each output of a jaxpr, whether a comparison's outcome in it could reach a result. None if all could.
Leaving = tuple[bool, ...] | None


def _fold(total: Any, *values: Any) -> Any:
    """0 while all are finite. A maximum would drop NaN."""
    jnp = jax.numpy
    for value in values:
        total += jnp.sum(jnp.where(jnp.isfinite(value), 0, jnp.abs(value)).astype(np.float32))
    return total


_fold_p = internals.define_primitive("whynan_fold", _fold, lambda total, *_: total)
_ZERO = core.Literal(np.float32(0), ShapedArray((), np.dtype(np.float32)))


@dataclass
class Probed:
    jaxpr: Any  # with the probed values after its own outputs
    count: int
    inputs: list[int]  # those that the caller has to probe


_done: weakref.WeakKeyDictionary[Any, dict[Leaving, Probed | None]] = weakref.WeakKeyDictionary()


def probed(jaxpr: Any, leaving: Leaving = None) -> Probed:
    known = _done.setdefault(jaxpr, {})
    if leaving not in known:
        known[leaving] = _Surgery(jaxpr, leaving).result()
    return known[leaving] or Probed(jaxpr, 0, [])


def _describe(atom: Any) -> Facts:
    code = dtype_code(atom.aval)
    is_scalar = bool(code) and not atom.aval.shape
    is_number = is_scalar and isinstance(atom, core.Literal) and atom.aval.dtype.kind != "c"
    return Facts(code, is_scalar, float(atom.val) if is_number else None)


def _add_op(planner: Planner, eqn: Any) -> int:
    name, operands = eqn.primitive.name, list(eqn.invars)
    if name in PRINTS or mark_of(eqn)[0] == LOSS:
        name = "item"
    elif name == "integer_pow":
        operands.append(eqn.params["y"])
    elif name == "jit" and eqn.params["name"] == "clip" and is_jax_function(eqn.params["jaxpr"].jaxpr):
        name = "clamp"  # its bounds are constants only out here
    elif name in ("swap", "addupdate"):  # into a reference, which is how a kernel gives its results
        planner.add_results(operands[1:2])
    elif _branches(eqn):
        # A flag that picks a branch is read, as by an `if`. A loop may carry it to its next iteration.
        carried = eqn.outvars[: scan_counts(eqn)[1]] if name == "scan" else []
        planner.add_results(atom for atom in (*operands, *carried) if not is_float(atom.aval))
    return planner.add_op(neutral_name(name), operands, eqn.outvars)


def _branches(eqn: Any) -> bool:
    inside = (inner for jaxpr in inner_jaxprs(eqn) for inner in jaxpr.eqns)
    return eqn.primitive.name == "cond" or any(map(_branches, inside))


class _Surgery:
    def __init__(self, jaxpr: Any, leaving: Leaving) -> None:
        self._jaxpr = jaxpr
        self._planner = Planner(_describe)
        self._planner.add_results(itertools.compress(jaxpr.outvars, leaving or itertools.repeat(True)))
        self._wanted: dict[Any, None] = {}
        self._eqns: list[Any] = []

    def result(self) -> Probed | None:
        jaxpr = self._jaxpr
        for eqn, op in [(eqn, _add_op(self._planner, eqn)) for eqn in live_eqns(jaxpr)]:
            self._want(self._planner.probes_of(op))
            self._eqns.append(self._entered(eqn))
            if eqn.primitive.name == "while":
                self._repeat_last_test(eqn)
        if not self._wanted:
            return None
        inputs = [index for index, var in enumerate(jaxpr.invars) if var in self._wanted]
        bound = set(jaxpr.invars)
        extra = [var for var in self._wanted if var not in bound]
        return Probed(jaxpr.replace(eqns=self._eqns, outvars=jaxpr.outvars + extra), len(extra), inputs)

    def _want(self, atoms: Iterable[Any]) -> None:
        self._wanted.update((atom, None) for atom in atoms if isinstance(atom, core.Var))

    def _leaving(self, outvars: Iterable[Any]) -> tuple[bool, ...]:
        return tuple(map(self._planner.outcome_leaves, outvars))

    def _entered(self, eqn: Any) -> Any:
        name = eqn.primitive.name
        if name in CALLS:
            return self._call(eqn)
        ways = {"scan": self._scan, "while": self._while, "cond": self._cond, "shard_map": self._shard_map}
        return ways[name](eqn) if name in ways else eqn

    def _results(self, avals: list[Any]) -> list[Any]:
        results = [core.Var(aval) for aval in avals]
        self._wanted.update(dict.fromkeys(results))
        return results

    def _zeros(self, aval: Any) -> Any:
        zeros = core.Var(aval)
        spread = {"shape": aval.shape, "broadcast_dimensions": (), "sharding": None}
        self._eqns.append(equation(jax.lax.broadcast_in_dim_p, [_ZERO], [zeros], **spread))
        return zeros

    def _call(self, eqn: Any) -> Any:
        name = eqn.primitive.name
        callee = eqn.params[CALLS[name]]
        inner = probed(opened(callee), self._leaving(eqn.outvars))
        self._want(eqn.invars[index] for index in inner.inputs)
        if not inner.count:
            return eqn
        outvars = eqn.outvars + self._results([var.aval for var in inner.jaxpr.outvars[-inner.count :]])
        callee = inner.jaxpr if callee is opened(callee) else callee.replace(jaxpr=inner.jaxpr)
        if name.startswith("custom_"):  # nothing is differentiated any more
            return eqn.replace(outvars=outvars, primitive=closed_call_p, params={"call_jaxpr": callee})
        params = {**eqn.params, CALLS[name]: callee}
        if name == "jit":
            params["out_shardings"] += (UNSPECIFIED,) * inner.count
            params["out_layouts"] += (None,) * inner.count
        return eqn.replace(outvars=outvars, params=params)

    def _scan(self, eqn: Any) -> Any:
        params = eqn.params
        leaving = self._leaving(eqn.outvars)
        if not has_probes(params["jaxpr"], leaving):
            return eqn
        at = scan_counts(eqn)[0]
        return eqn.replace(
            invars=[*eqn.invars[:at], _ZERO, *eqn.invars[at:]],
            outvars=self._results([_ZERO.aval]) + eqn.outvars,
            params={**internals.with_one_more_carried(eqn), "jaxpr": folded(params["jaxpr"], at, leaving)},
        )

    def _while(self, eqn: Any) -> Any:
        params = eqn.params
        # Any flag that is carried may end the loop. JAX's own samplers compare what they are about to reject.
        is_own = is_jax_function(params["body_jaxpr"].jaxpr)
        leaving = tuple(not is_own and var.aval.dtype == bool for var in eqn.outvars)
        if not has_probes(params["body_jaxpr"], leaving):
            return eqn
        test, at = params["cond_jaxpr"], params["cond_nconsts"]
        # Under vmap, each carried value begins with the axes of the condition.
        aval = ShapedArray(test.out_avals[0].shape, np.dtype(np.float32))
        invars = [*test.jaxpr.invars[:at], core.Var(aval), *test.jaxpr.invars[at:]]
        zeros = self._zeros(aval)
        at += params["body_nconsts"]
        return eqn.replace(
            invars=[*eqn.invars[:at], zeros, *eqn.invars[at:]],
            outvars=self._results([aval]) + eqn.outvars,
            params={
                **params,
                "cond_jaxpr": test.replace(jaxpr=test.jaxpr.replace(invars=invars)),
                "body_jaxpr": folded(params["body_jaxpr"], params["body_nconsts"], leaving, aval),
            },
        )

    def _repeat_last_test(self, eqn: Any) -> None:
        """A condition has no output for a probe, but a NaN that ended the loop shows once more after it."""
        test = eqn.params["cond_jaxpr"]
        if test.effects or not has_probes(test, None):
            return
        again = folded(test, 0, None)
        operands = [_ZERO, *eqn.invars[: eqn.params["cond_nconsts"]], *eqn.outvars]
        results = [*self._results([_ZERO.aval]), core.Var(test.out_avals[0])]
        self._eqns.append(equation(closed_call_p, operands, results, call_jaxpr=again))

    def _cond(self, eqn: Any) -> Any:
        branches = eqn.params["branches"]
        leaving = self._leaving(eqn.outvars)
        if not any(has_probes(branch, leaving) for branch in branches):
            return eqn
        return eqn.replace(
            invars=[eqn.invars[0], _ZERO, *eqn.invars[1:]],
            outvars=self._results([_ZERO.aval]) + eqn.outvars,
            params={**eqn.params, "branches": tuple(folded(branch, 0, leaving) for branch in branches)},
        )

    def _shard_map(self, eqn: Any) -> Any:
        """Each shard gives a number of its own, so no collective is added inside."""
        params = eqn.params
        body, leaving = core.ClosedJaxpr(params["jaxpr"], ()), self._leaving(eqn.outvars)
        if not has_probes(body, leaving):
            return eqn
        axes = manual_axes(eqn)
        one, each = (
            ShapedArray((size,), np.dtype(np.float32))
            for size in (1, math.prod(params["mesh"].shape[axis] for axis in axes))
        )
        return eqn.replace(
            invars=[self._zeros(one), *eqn.invars],
            outvars=self._results([each]) + eqn.outvars,
            params={
                **params,
                "jaxpr": folded(body, 0, leaving, one).jaxpr,
                "in_specs": (jax.P(), *params["in_specs"]),
                "out_specs": (jax.P(tuple(axes)), *params["out_specs"]),
            },
        )


def has_probes(closed: Any, leaving: Leaving) -> bool:
    inner = probed(closed.jaxpr, leaving)
    return bool(inner.count or inner.inputs)


def hides_harm_in_kernel(jaxpr: Any) -> bool:
    """Whether a Pallas kernel needs probes, for which it has no output."""
    kernels = (opened(eqn.params["jaxpr"]) for eqn in all_eqns(jaxpr) if eqn.primitive.name == "pallas_call")
    return any(inner.count or inner.inputs for inner in map(probed, kernels))


def folded(closed: Any, at: int, leaving: Leaving, aval: Any = _ZERO.aval) -> Any:
    """With one more input, at `at`, and one more output, the first: that input, unless a probe trips."""
    inner = probed(closed.jaxpr, leaving)
    jaxpr, own = inner.jaxpr, len(closed.jaxpr.outvars)
    before, after = core.Var(aval), core.Var(aval)
    values = [before, *jaxpr.outvars[own:], *(jaxpr.invars[index] for index in inner.inputs)]
    return closed.replace(
        jaxpr=jaxpr.replace(
            invars=[*jaxpr.invars[:at], before, *jaxpr.invars[at:]],
            eqns=[*jaxpr.eqns, equation(_fold_p, values, [after])],
            outvars=[after, *jaxpr.outvars[:own]],
        )
    )
