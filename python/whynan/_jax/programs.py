"""Ends each program that JAX compiles with a call that checks it, or with a summary of its values."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from whynan._core import CompiledProgram, Place, define_op, recorder, training, xla_calls
from whynan._jax import internals
from whynan._jax.context import Context, live_context
from whynan._jax.devices import uses_reductions
from whynan._jax.gradients import accumulated_rounds, gradients_in, other_readers, weights_in
from whynan._jax.internals import UNSPECIFIED, Params, core, jax, scopes_of
from whynan._jax.internals.check_op import check_p
from whynan._jax.jaxprs import PRINTS, all_eqns, dtype_code, is_float, is_jax_function, stored
from whynan._jax.ops import neutral_name
from whynan._jax.probes import hides_harm_in_kernel, probed
from whynan._jax.step_marks import losses_in
from whynan._jax.summaries import summary_equation
from whynan._jax.walker import CannotReplay

# So many first operands of these ops make the result non-finite wherever they are.
_CARRIED_OPERANDS = {"add": 2, "sub": 2, "mul": 2, "div": 1, "neg": 1}

by_number: weakref.WeakValueDictionary[int, Program] = weakref.WeakValueDictionary()
_instrumented: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Program:
    """A jaxpr as it was traced, with the loss that `grad` leaves unused. Its executables keep it alive."""

    def __init__(self, closed: Any, inputs: list[int], outputs: list[int], checked: list[Any]) -> None:
        # A copy, or this would keep its own key alive.
        self.jaxpr, self.consts = closed.jaxpr.replace(), closed.consts
        self.inputs, self.outputs = inputs, outputs  # the positions of those that the check is given
        self.gradients = gradients_in(self.jaxpr)
        places = {id(atom): place for place, atom in enumerate(checked)}
        self.losses = [places[id(loss)] for loss in losses_in(self.jaxpr)]
        self.bad_state: set[int] = set()  # hashes of what the model last returned that was not finite
        self.contexts: dict[object, Context] = {}
        names = [eqn.primitive.name for eqn in all_eqns(self.jaxpr)]
        self.ops = len(names)
        self.compiled = CompiledProgram("a JAX function", "run with JAX_DISABLE_JIT=1", self.ops)
        is_own = is_jax_function(self.jaxpr)
        self.name = neutral_name(self.jaxpr.debug_info.func_name) if is_own else "jit"
        is_layer = "dot_general" in names or "conv_general_dilated" in names
        # One of JAX's own functions is called from many lines, which only a replay tells apart.
        stack = 0 if is_own else live_context({}).stack
        results = [self.jaxpr.outvars[index] for index in outputs]
        shown = _shown_by_others(self.jaxpr, results)
        weights = set(weights_in(self.jaxpr)) if len(self.gradients) == 1 else set()
        readers = other_readers(self.jaxpr, weights)
        self.updates = not readers.isdisjoint(("add", "sub"))
        is_only_gradient = not readers and weights <= set(checked[: len(inputs)])
        if rounds := accumulated_rounds(self.jaxpr):
            training.optimizer_gathers(rounds)
        # If these outputs are finite, all are.
        self.telling = [
            i for i, var in enumerate(results) if not isinstance(var, core.Var) or var not in shown
        ]
        self.is_one_op = is_own and not is_layer and not self.gradients and "cond" not in names
        self.calls_host = any(name in PRINTS or "callback" in name for name in names)
        ends = [stored(var.aval) for var in checked[: len(inputs) + len(outputs)]]
        self.bytes = sum(aval.size * aval.dtype.itemsize for aval in ends)
        self.number = xla_calls.define(
            Place(define_op("jit", False), stack, backward=_returns_gradients(self.jaxpr)),
            [dtype_code(var.aval) for var in checked],
            [aval.shape for aval in ends],
            len(inputs),
            self.telling,
            self.ops,
            self.gradients,
            [i for i in range(len(inputs)) if is_only_gradient and checked[i] in weights],
            self.updates,
            self.is_one_op,
            self.name in ("add", "sub"),
        )
        by_number[self.number] = self

    @property
    def ends(self) -> list[Any]:
        """The types of the inputs and the outputs that the check is given."""
        jaxpr = self.jaxpr
        return [jaxpr.invars[i].aval for i in self.inputs] + [jaxpr.outvars[i].aval for i in self.outputs]

    def arrays_in(self, contents: list[bytes]) -> list[Any]:
        pairs = zip(contents, map(stored, self.ends), strict=True)
        return [np.frombuffer(content, aval.dtype).reshape(aval.shape) for content, aval in pairs]

    def stand_in(self, index: int) -> Any:
        """For an input that no output needs, and that the compiled code was never given."""
        aval = self.jaxpr.invars[index].aval
        if not dtype_code(aval) and getattr(aval, "dtype", None) != jax.dtypes.float0:
            raise CannotReplay(f"an argument of type {aval}")
        return (np.ones if is_float(aval) else np.zeros)(stored(aval).shape, stored(aval).dtype)


def _shown_by_others(jaxpr: Any, results: list[Any]) -> set[Any]:
    """Values that cannot be non-finite unless a later result is, as Adam's mean shows in the new weights."""
    checked = {var for var in results if isinstance(var, core.Var)}
    shown: set[Any] = set()
    for eqn in reversed(jaxpr.eqns):
        operands = eqn.invars[: _CARRIED_OPERANDS.get(eqn.primitive.name, 0)]
        if operands and eqn.outvars[0].aval.size and (eqn.outvars[0] in checked or eqn.outvars[0] in shown):
            shown.update(var for var in operands if isinstance(var, core.Var))
    return shown


def _returns_gradients(jaxpr: Any) -> bool:
    outputs = {var for var in jaxpr.outvars if isinstance(var, core.Var)}
    producers = (eqn for eqn in jaxpr.eqns if not outputs.isdisjoint(eqn.outvars))
    return any("transpose()" in scopes_of(eqn.source_info) for eqn in producers)


def is_new(closed: Any) -> bool:
    return closed not in _instrumented


def with_check(params: Params) -> tuple[Program, Params]:
    closed = params["jaxpr"]
    if is_new(closed):
        _instrumented[closed] = *_with_check(closed), internals.needed_inputs(closed.jaxpr)
    program, jaxpr, needed = _instrumented[closed]
    # JAX drops an unused argument, and does not donate it. A probe may still need it.
    donated = [
        a and (b or params["keep_unused"]) for a, b in zip(params["donated_invars"], needed, strict=True)
    ]
    params = {**params, "jaxpr": jaxpr, "donated_invars": tuple(donated)}
    if uses_reductions():
        params["out_shardings"] = *params["out_shardings"], UNSPECIFIED
        params["out_layouts"] = *params["out_layouts"], None
    return program, params


def _with_check(closed: Any) -> tuple[Program, Any]:
    own = closed.jaxpr.outvars
    inner = probed(closed.jaxpr)
    jaxpr = inner.jaxpr
    is_output = {var for var in own if isinstance(var, core.Var)}
    probes = [*jaxpr.outvars[len(own) :], *(jaxpr.invars[index] for index in inner.inputs)]
    probes = [var for var in probes if var not in is_output]
    losses = losses_in(closed.jaxpr)
    probes += [loss for loss in losses if not any(loss is atom for atom in (*own, *probes))]
    needed = internals.needed_inputs(jaxpr.replace(outvars=own + probes))
    if any(isinstance(var.aval, jax.ref.AbstractRef) for var in jaxpr.invars + jaxpr.constvars):
        recorder.unwatched("what JAX functions write to mutable references", False)
    if hides_harm_in_kernel(closed.jaxpr):
        recorder.unwatched("a Pallas kernel in which harm could hide; run its plain JAX equivalent", True)
    inputs = [index for index, var in enumerate(jaxpr.invars) if needed[index] and dtype_code(var.aval)]
    outputs = [index for index, var in enumerate(own) if dtype_code(var.aval)]
    checked = [*(jaxpr.invars[index] for index in inputs), *(own[index] for index in outputs), *probes]
    program = Program(closed, inputs, outputs, checked)
    names = closed.jaxpr.debug_info  # which JAX's error messages use
    if uses_reductions():
        last = summary_equation([own[outputs[place]] for place in program.telling], probes, losses)
        names = names._replace(result_paths=None if names.result_paths is None else (*names.result_paths, ""))
    else:
        last = internals.equation(check_p, checked, [], program=program)
    jaxpr = jaxpr.replace(eqns=[*jaxpr.eqns, last], outvars=own + last.outvars, debug_info=names)
    return program, closed.replace(jaxpr=jaxpr)
