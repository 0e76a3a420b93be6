"""What the probes and the replay both need to know of a jaxpr."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from whynan import _core
from whynan._jax.internals import FOLDER, ShapedArray, core, jax, physical_aval, scopes_of

# Each primitive that only calls a jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
PRINTS = {"debug_print", "debug_callback"}
# Scopes of the unused barriers that mark a gradient's weights and loss. The site's number follows.
WEIGHTS = "whynan.weights."
LOSS = "whynan.loss."
# The same for the marks of step_marks.py, which keep no value alive.
STEP = "whynan.step."


def opened(jaxpr: Any) -> Any:
    """Since JAX 0.11, a jaxpr holds its own constants, and this is the jaxpr itself."""
    return jaxpr.jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else jaxpr


def inner_jaxprs(eqn: Any) -> Iterator[Any]:
    for param in eqn.params.values():
        for item in param if isinstance(param, tuple) else [param]:
            if isinstance(item, core.ClosedJaxpr | core.Jaxpr):
                yield opened(item)


def manual_axes(shard_map: Any) -> list[Any]:
    params = shard_map.params
    return sorted(params.get("newly_manual_axes", params.get("manual_axes")))  # the latter before JAX 0.10


def all_eqns(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from all_eqns(inner)


def mark_of(eqn: Any) -> tuple[str, int]:
    """WEIGHTS or LOSS, and the site. A gradient inside another is only part of that one's forward pass."""
    scopes = scopes_of(eqn.source_info) if eqn.primitive.name == "optimization_barrier" else ()
    if scopes and scopes[-1].startswith((WEIGHTS, LOSS)) and "jvp()" not in scopes:
        kind, _, site = scopes[-1].rpartition(".")
        return kind + ".", int(site)
    return "", 0


_live: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def live_eqns(jaxpr: Any) -> list[Any]:
    """Those that an output, an effect or a mark needs. The whole forward pass of a jitted `init` is dead."""
    if jaxpr not in _live:
        needed = {var for var in jaxpr.outvars if isinstance(var, core.Var)}
        eqns = []
        for eqn in reversed(jaxpr.eqns):
            if eqn.effects or not needed.isdisjoint(eqn.outvars) or _holds_mark(eqn):
                needed.update(var for var in eqn.invars if isinstance(var, core.Var))
                eqns.append(eqn)
        _live[jaxpr] = eqns[::-1]
    return _live[jaxpr]


_last_reads: weakref.WeakKeyDictionary[Any, list[list[Any]]] = weakref.WeakKeyDictionary()


def last_reads(jaxpr: Any) -> list[list[Any]]:
    """For each of the live equations, the variables that nothing needs after it."""
    if jaxpr not in _last_reads:
        needed = {var for var in jaxpr.outvars if isinstance(var, core.Var)}
        lists = []
        for eqn in reversed(live_eqns(jaxpr)):
            named = {var for var in (*eqn.invars, *eqn.outvars) if isinstance(var, core.Var)}
            lists.append(list(named - needed))
            needed |= named
        _last_reads[jaxpr] = lists[::-1]
    return _last_reads[jaxpr]


def _holds_mark(eqn: Any) -> bool:
    return bool(mark_of(eqn)[0]) or any(_holds_mark(e) for inner in inner_jaxprs(eqn) for e in inner.eqns)


def is_jax_function(jaxpr: Any) -> bool:
    return str(jaxpr.debug_info.func_filename or FOLDER).startswith(FOLDER)


def search_in(jaxpr: Any) -> str:
    """The name of JAX's own function, if a NaN decides it unseen. A search takes NaN for a number."""
    name = str(jaxpr.debug_info.func_name)
    return name if _core.only_decides(name) and is_jax_function(jaxpr) else ""


def is_float(aval: Any) -> bool:
    return isinstance(aval, ShapedArray) and bool(jax.dtypes.issubdtype(aval.dtype, np.inexact))


def is_key(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key))


def stored(aval: Any) -> Any:
    """The type as it is in memory: a random key is some integers."""
    return physical_aval(aval)


def dtype_code(aval: Any) -> int:
    """0 for what whynan cannot read, such as a token, a reference or packed 4-bit numbers."""
    return _core.dtype_named(stored(aval).dtype.name) if isinstance(aval, ShapedArray) else 0
