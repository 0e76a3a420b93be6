"""What a jaxpr says of the gradients that it takes, and of the updates by them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from whynan._core import LibraryRole
from whynan._jax.internals import FOLDER, core, frames_of, scan_counts, scopes_of
from whynan._jax.jaxprs import CALLS, WEIGHTS, all_eqns, inner_jaxprs, mark_of, opened
from whynan._stacks import has_role


def gradients_in(jaxpr: Any) -> list[tuple[int, int]]:
    """The site of each gradient that a run takes, and how many times in a row."""
    found = []
    for eqn in jaxpr.eqns:
        kind, site = mark_of(eqn)
        inner = next(filter(None, map(gradients_in, inner_jaxprs(eqn))), [])
        if kind == WEIGHTS:
            found.append((site, 1))
        elif inner and eqn.primitive.name == "scan" and not keeps_weights(eqn):
            found += [(inner[0][0], inner[0][1] * eqn.params["length"]), *inner[1:]]
        else:
            found += inner
    return found


def weights_in(jaxpr: Any) -> Iterator[Any]:
    """The variables that its gradients are taken for. One that a loop or a branch binds is not its own."""
    for eqn in jaxpr.eqns:
        if mark_of(eqn)[0] == WEIGHTS:
            yield from (var for var in eqn.invars if isinstance(var, core.Var))
        elif eqn.primitive.name in CALLS:
            callee = opened(eqn.params[CALLS[eqn.primitive.name]])
            given = dict(zip(callee.invars, eqn.invars, strict=False))
            yield from (v for var in weights_in(callee) if isinstance(v := given.get(var, var), core.Var))
        else:
            for inner in inner_jaxprs(eqn):
                yield from weights_in(inner)


def keeps_weights(scan: Any) -> bool:
    """Whether every iteration takes its gradients for the same weights, as over micro-batches."""
    body = scan.params["jaxpr"].jaxpr
    weights = set(weights_in(body))
    return bool(weights) and weights <= set(body.invars[: scan_counts(scan)[0]])


def other_readers(jaxpr: Any, weights: set[Any]) -> set[str]:
    """The primitives that read the weights outside a gradient."""
    return {
        eqn.primitive.name
        for eqn in jaxpr.eqns
        if any(isinstance(var, core.Var) and var in weights for var in eqn.invars)
        and eqn.primitive.name != "optimization_barrier"
        and "jvp()" not in scopes_of(eqn.source_info)
    }


def accumulated_rounds(jaxpr: Any) -> int:
    """How many gradients a library's optimizer gathers for an update: it counts them modulo that. Else 0."""
    for eqn in all_eqns(jaxpr):
        is_modulo = eqn.primitive.name == "jit" and eqn.params["name"] == "remainder"
        if is_modulo and isinstance(eqn.invars[1], core.Literal) and _is_in_accumulator(eqn):
            return int(eqn.invars[1].val)
    return 0


def _is_in_accumulator(eqn: Any) -> bool:
    codes = (code for code, _ in frames_of(eqn.source_info))
    caller = next((code for code in codes if not code.co_filename.startswith(FOLDER)), None)
    return caller is not None and has_role(LibraryRole.ACCUMULATOR, caller.co_filename, caller.co_name)
