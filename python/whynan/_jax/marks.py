"""Keeps probes and marks out of the jaxprs, modules and executables that a program can print or save."""

from __future__ import annotations

import weakref
from typing import Any

from whynan._jax import internals
from whynan._jax.internals import OWN_SCOPE, core, scopes_of
from whynan._jax.jaxprs import LOSS, STEP, WEIGHTS, opened

_unmarked: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def unmarked(value: Any) -> Any:
    """A jaxpr as JAX would have traced it unwatched, or the same for any parameter of an equation."""
    if isinstance(value, tuple):
        items = [unmarked(item) for item in value]
        if _are_same(items, value):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return value
    if value not in _unmarked:
        _unmarked[value] = _changed(value)
    return _unmarked[value] or value


def _changed(jaxpr: Any) -> Any:
    """None if it has no marks: as a value, it would keep its own key alive."""
    if opened(jaxpr) is not jaxpr:
        inner = unmarked(jaxpr.jaxpr)
        return None if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
    eqns = [_unmarked_eqn(eqn) for eqn in jaxpr.eqns if not _is_mark(eqn)]
    return None if _are_same(eqns, jaxpr.eqns) else jaxpr.replace(eqns=eqns)


def _is_mark(eqn: Any) -> bool:
    return any(scope.startswith((WEIGHTS, LOSS, STEP)) for scope in scopes_of(eqn.source_info))


def _unmarked_eqn(eqn: Any) -> Any:
    params = {name: unmarked(param) for name, param in eqn.params.items()}
    has_own_scope = any(scope.startswith(OWN_SCOPE) for scope in scopes_of(eqn.source_info))
    if not has_own_scope and _are_same(params.values(), eqn.params.values()):
        return eqn
    return eqn.replace(params=params, source_info=internals.without_own_scopes(eqn.source_info))


def _are_same(these: Any, those: Any) -> bool:
    return len(these) == len(those) and all(a is b for a, b in zip(these, those, strict=True))
