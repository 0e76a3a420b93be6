"""Watches JAX: each compiled call is checked as it ends, and a suspect one is replayed op by op."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from whynan import _core
from whynan._core import Level, xla_calls, xla_steps
from whynan._jax import internals
from whynan._jax.boundary import Boundary
from whynan._jax.calls import Calls
from whynan._jax.devices import uses_reductions
from whynan._jax.internals.arrays import on_arrival, on_read
from whynan._jax.internals.derivatives import keep_own_lines, mark_derivatives, on_gradient
from whynan._jax.internals.dispatch import keep_stages_plain, on_dispatch, on_fast_call, once_ready
from whynan._jax.interpreter import ENTERED
from whynan._jax.marks import unmarked
from whynan._jax.optax_hooks import OptaxHooks
from whynan._jax.pending import Pending
from whynan._jax.rounding import Rounding
from whynan._jax.steps import JaxSteps
from whynan._jax.training import Training
from whynan._patches import never_throw

if TYPE_CHECKING:
    from whynan._session import Session


def attach(session: Session) -> None:
    patches = session.patches
    training = Training()
    rounding = Rounding(session.level)
    patches.callback(rounding.forget)
    calls = Calls(session, training, rounding)
    steps = JaxSteps()
    pending = Pending(session, calls, rounding, steps)
    boundary = Boundary(session, calls, pending, training, rounding, steps)
    # What was traced or compiled before has no probes, and what is compiled from now on must not stay.
    internals.jax.clear_caches()
    patches.callback(internals.jax.clear_caches)
    xla_calls.set_watching(True)
    patches.callback(xla_calls.set_watching, False)
    keep_own_lines(patches)
    mark_derivatives(patches, ENTERED)
    check_call = once_ready(
        lambda: xla_calls.ended_well() or uses_reductions(), never_throw(calls.after_call)
    )
    report_steps = never_throw(steps.after_calls)

    def after_call(results: Any, given: Any) -> None:
        check_call(results, given)
        if xla_steps.has_any() and not internals.thread.is_ours:
            report_steps()

    on_dispatch(patches, pending.probed, after_call)
    on_fast_call(patches, after_call)
    keep_stages_plain(patches, pending.probed, unmarked, after_call)
    internals.hide_quiet_events(patches)
    on_gradient(patches, boundary.around_gradient)
    on_read(patches, lambda: pending.queue or rounding.holds_values, boundary.escape)
    on_arrival(patches, boundary.arrive)
    pending.attach(patches)
    session.catch_up_hooks.append(never_throw(pending.catch_up))
    session.settle_hooks += never_throw(calls.finish), never_throw(_core.training.no_gradient_follows)
    if session.level is not Level.sentinel:
        session.on_import("optax", lambda: OptaxHooks(steps, pending).attach(session.patches))
        session.settle_hooks.append(never_throw(steps.settle))
