"""Makes a jaxpr also return the values whose harm could vanish before its outputs."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from whynan._jax import internals
from whynan._jax.internals import UNSPECIFIED, core, jax
from whynan._jax.jaxprs import CALLS, LOSS, PRINTS, dtype_code, is_float, live_eqns, mark_of, opened

_DECIDES = {"argmax", "argmin", "sort", "top_k", "approx_top_k", "is_finite"}
# Their result is finite if their one tensor operand is, or else NaN, which does not vanish.
_KEEPS_FINITE = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "copy", "stop_gradient"),
    *("neg", "abs", "sqrt", "max"),
}
_BOUNDED = {"logistic", "tanh", "erf", "sin", "cos", "iota"}


def _fold(total: Any, *values: Any) -> Any:
    """0 while all are finite. A maximum would drop NaN."""
    jnp = jax.numpy
    for value in values:
        total += jnp.sum(jnp.where(jnp.isfinite(value), 0, jnp.abs(value)).astype(np.float32))
    return total


_fold_p = internals.define_primitive("whynan_fold", _fold)
_ZERO = core.Literal(np.float32(0), core.ShapedArray((), np.dtype(np.float32)))


@dataclass
class Probed:
    jaxpr: Any  # with the probed values after its own outputs
    count: int
    inputs: list[int]  # those that the caller has to probe


_done: weakref.WeakKeyDictionary[Any, Probed | None] = weakref.WeakKeyDictionary()


def probed(jaxpr: Any) -> Probed:
    if jaxpr not in _done:
        _done[jaxpr] = _Surgery(jaxpr).result()
    return _done[jaxpr] or Probed(jaxpr, 0, [])


def _at_risk(eqn: Any) -> list[Any]:
    name, operands = eqn.primitive.name, eqn.invars
    if name == "div":
        return [operands[1]]
    if name == "pow":
        is_growing = isinstance(operands[1], core.Literal) and np.all(operands[1].val >= 0)
        return [] if is_growing else [operands[0]]
    if name in ("eq", "ne"):
        other = operands[1]
        is_test = other is operands[0] or (
            isinstance(other, core.Literal) and is_float(other.aval) and np.all(np.isinf(other.val))
        )
        return [operands[0]] if is_test else []
    is_risky = (
        name in _DECIDES
        or name in PRINTS
        or name == "rsqrt"
        or (name == "integer_pow" and eqn.params["y"] < 0)
        or (name == "convert_element_type" and np.issubdtype(eqn.params["new_dtype"], np.integer))
        or mark_of(eqn)[0] == LOSS
    )
    return list(operands) if is_risky else []


def _is_wide(aval: Any) -> bool:
    return is_float(aval) and jax.numpy.finfo(aval.dtype).maxexp >= 128


def _source_of(eqn: Any) -> Any:
    """The operand to probe in place of the result, if the op can hardly overflow. None if there is none."""
    name = eqn.primitive.name
    tensors = [operand for operand in eqn.invars if not isinstance(operand, core.Literal)]
    is_wide = _is_wide(eqn.outvars[0].aval)
    if name == "div" and is_wide and not eqn.invars[1].aval.shape and eqn.invars[0].aval.shape:
        return eqn.invars[0]  # a mean, or Adam's correction
    keeps = name in _KEEPS_FINITE or (is_wide and name in ("add", "sub"))
    keeps = keeps or (name == "convert_element_type" and is_wide and eqn.invars[0].aval.dtype != np.float64)
    has_finite_literals = all(np.all(np.isfinite(o.val)) for o in eqn.invars if isinstance(o, core.Literal))
    return tensors[0] if keeps and len(tensors) == 1 and has_finite_literals else None


class _Surgery:
    def __init__(self, jaxpr: Any) -> None:
        self._jaxpr = jaxpr
        self._producers: dict[Any, Any] = {}
        self._wanted: dict[Any, None] = {}
        self._eqns: list[Any] = []

    def result(self) -> Probed | None:
        jaxpr = self._jaxpr
        for eqn in live_eqns(jaxpr):
            for operand in _at_risk(eqn):
                # An infinite divisor does harm only by way of an overflow, but a NaN counts everywhere else.
                self._want(operand, eqn.primitive.name in ("div", "rsqrt", "pow", "integer_pow"))
            self._eqns.append(self._entered(eqn))
            self._producers.update(dict.fromkeys(eqn.outvars, eqn))
        if not self._wanted:
            return None
        inputs = [index for index, var in enumerate(jaxpr.invars) if var in self._wanted]
        bound = set(jaxpr.invars)
        extra = [var for var in self._wanted if var not in bound]
        return Probed(jaxpr.replace(eqns=self._eqns, outvars=jaxpr.outvars + extra), len(extra), inputs)

    def _want(self, var: Any, is_divisor: bool = False) -> None:
        while not isinstance(var, core.Literal) and is_float(var.aval) and dtype_code(var.aval):
            producer = self._producers.get(var) if is_divisor else None
            if producer is not None and producer.primitive.name in _BOUNDED:
                return
            source = _source_of(producer) if producer is not None else None
            if source is None:
                self._wanted[var] = None
                return
            var = source

    def _entered(self, eqn: Any) -> Any:
        name = eqn.primitive.name
        if name in CALLS:
            return self._call(eqn)
        enter = {"scan": self._scan, "while": self._while, "cond": self._cond}.get(name)
        return enter(eqn) if enter else eqn

    def _results(self, avals: list[Any]) -> list[Any]:
        results = [core.Var(aval) for aval in avals]
        self._wanted.update(dict.fromkeys(results))
        return results

    def _call(self, eqn: Any) -> Any:
        name = eqn.primitive.name
        callee = eqn.params[CALLS[name]]
        inner = probed(opened(callee))
        for index in inner.inputs:
            self._want(eqn.invars[index])
        if not inner.count:
            return eqn
        outvars = eqn.outvars + self._results([var.aval for var in inner.jaxpr.outvars[-inner.count :]])
        callee = inner.jaxpr if callee is opened(callee) else callee.replace(jaxpr=inner.jaxpr)
        if name.startswith("custom_"):  # nothing is differentiated any more
            return eqn.replace(outvars=outvars, primitive=core.closed_call_p, params={"call_jaxpr": callee})
        params = {**eqn.params, CALLS[name]: callee}
        if name == "jit":
            params["out_shardings"] += (UNSPECIFIED,) * inner.count
            params["out_layouts"] += (None,) * inner.count
        return eqn.replace(outvars=outvars, params=params)

    def _scan(self, eqn: Any) -> Any:
        params = eqn.params
        if not has_probes(params["jaxpr"]):
            return eqn
        at = params["num_consts"]
        return eqn.replace(
            invars=[*eqn.invars[:at], _ZERO, *eqn.invars[at:]],
            outvars=self._results([_ZERO.aval]) + eqn.outvars,
            params={**params, "jaxpr": folded(params["jaxpr"], at), "num_carry": params["num_carry"] + 1},
        )

    def _while(self, eqn: Any) -> Any:
        params = eqn.params
        if not has_probes(params["body_jaxpr"]):
            return eqn
        test, at = params["cond_jaxpr"], params["cond_nconsts"]
        # Under vmap, each carried value begins with the axes of the condition.
        aval = core.ShapedArray(test.out_avals[0].shape, np.dtype(np.float32))
        invars = [*test.jaxpr.invars[:at], core.Var(aval), *test.jaxpr.invars[at:]]
        zeros = core.Var(aval)
        spread = {"shape": aval.shape, "broadcast_dimensions": (), "sharding": None}
        self._eqns.append(core.new_jaxpr_eqn([_ZERO], [zeros], jax.lax.broadcast_in_dim_p, spread, set()))
        at += params["body_nconsts"]
        return eqn.replace(
            invars=[*eqn.invars[:at], zeros, *eqn.invars[at:]],
            outvars=self._results([aval]) + eqn.outvars,
            params={
                **params,
                "cond_jaxpr": test.replace(jaxpr=test.jaxpr.replace(invars=invars)),
                "body_jaxpr": folded(params["body_jaxpr"], params["body_nconsts"], aval),
            },
        )

    def _cond(self, eqn: Any) -> Any:
        branches = eqn.params["branches"]
        if not any(map(has_probes, branches)):
            return eqn
        return eqn.replace(
            invars=[eqn.invars[0], _ZERO, *eqn.invars[1:]],
            outvars=self._results([_ZERO.aval]) + eqn.outvars,
            params={**eqn.params, "branches": tuple(folded(branch, 0) for branch in branches)},
        )


def has_probes(closed: Any) -> bool:
    inner = probed(closed.jaxpr)
    return bool(inner.count or inner.inputs)


def folded(closed: Any, at: int, aval: Any = _ZERO.aval) -> Any:
    """With one more input, at `at`, and one more output, the first: that input, unless a probe trips."""
    inner = probed(closed.jaxpr)
    jaxpr, own = inner.jaxpr, len(closed.jaxpr.outvars)
    before, after = core.Var(aval), core.Var(aval)
    values = [before, *jaxpr.outvars[own:], *(jaxpr.invars[index] for index in inner.inputs)]
    return closed.replace(
        jaxpr=jaxpr.replace(
            invars=[*jaxpr.invars[:at], before, *jaxpr.invars[at:]],
            eqns=[*jaxpr.eqns, core.new_jaxpr_eqn(values, [after], _fold_p, {}, set())],
            outvars=[after, *jaxpr.outvars[:own]],
        )
    )
