"""Runs a jaxpr again, one equation at a time, and shows each to the recorder."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from whynan._core import Sink, Value, training, values
from whynan._jax import loops, shards
from whynan._jax.context import Context
from whynan._jax.evaluate import evaluate
from whynan._jax.gradients import gradients_in
from whynan._jax.jaxprs import (
    CALLS,
    LOSS,
    PRINTS,
    WEIGHTS,
    inner_jaxprs,
    is_float,
    mark_of,
    opened,
    search_in,
    stored,
)
from whynan._jax.ops import TESTS, place_of
from whynan._jax.slots import Slot, filler_slot, held_slot, literal_slot, slot_of
from whynan._jax.training import Training
from whynan._jax.walker import IDENTITIES, CannotReplay, Iteration, Walker
from whynan._values import rerun_by

ENTERED = {*CALLS, "scan", "while", "cond", "shard_map", "optimization_barrier"}


class Interpreter(Walker[Slot]):
    def __init__(self, gradients: Training) -> None:
        self.training = gradients
        self.ops = 0
        self._bodies: dict[Any, loops.Body] = {}

    def run(self, closed: Any, arguments: Sequence[Slot], context: Context, at: Iteration) -> list[Slot]:
        if search := search_in(opened(closed)):
            undefined = [slot for slot in arguments if not slot.is_finite and np.isnan(slot.array).any()]
            values.judge(Sink.DECISION, context.stack, search, _tensors(undefined))
        return super().run(closed, arguments, context, at)

    def array_of(self, tensor: Slot) -> Any:
        return tensor.array

    def captured(self, const: Any) -> Slot:
        return held_slot(const)

    def literal(self, literal: Any) -> Slot:
        if np.ndim(literal.val):
            return held_slot(literal.val)
        with np.errstate(all="ignore"):
            return literal_slot(np.asarray(held_slot(literal.val).array, stored(literal.aval).dtype))

    def row(self, whole: Slot, index: int, context: Context) -> Slot:
        return whole.rows.get(index) or loops.part_of(whole, index, context)

    def stack_for(self, aval: Any) -> loops.Rows:
        return loops.Rows(aval)

    def chosen(self, takes_new: Any, new: Slot, old: Slot, context: Context) -> Slot:
        which, chosen = slot_of(takes_new), slot_of(np.where(takes_new, new.array, old.array))
        inputs = [which.value, new.value, old.value]
        values.observe(place_of("select_n", context, ()), inputs, [chosen.value], None)
        return chosen

    def iterate(
        self, loop: Any, body: Any, turn: int, arguments: list[Slot], context: Context, at: Iteration
    ) -> list[Slot]:
        known = self._bodies.get(body) or self._bodies.setdefault(body, loops.Body(body))
        is_same_gradient = turn and loop.primitive.name == "scan" and known.keeps_weights(loop)
        with self.training.in_step() if is_same_gradient else contextlib.nullcontext():
            return known.run(self, arguments, context, at)

    def branch(
        self, cond: Any, taken: Any, operands: list[Slot], context: Context, at: Iteration
    ) -> list[Slot]:
        values.identify(operands[0].value)
        if operands[0].value.has_origins and not context.tests_for_itself:
            values.judge(Sink.ESCAPE, context.stack, "cond", [operands[0].value])  # as an `if` reads it
        # Steps are counted as in a call that is not replayed, where the branch is not known.
        if not gradients_in(taken.jaxpr):
            self.training.count(next(filter(None, map(gradients_in, inner_jaxprs(cond))), []))
        return super().branch(cond, taken, operands, context, at)

    def loop_ended(self, outcome: Slot, context: Context) -> None:
        values.loop_tested(context.stack, outcome.value)

    def apply(self, eqn: Any, operands: list[Slot], context: Context, at: Iteration) -> list[Slot]:
        name = eqn.primitive.name
        self.ops += 1
        if context.is_in_reduction:
            operands = [filler_slot(o.array) if o.is_literal and np.isnan(o.array) else o for o in operands]
        if (results := self.enter(eqn, operands, context, at)) is not None:
            return results
        if name == "shard_map":
            return shards.shard_map(self, eqn, operands, context, at)
        if name in IDENTITIES:
            self._follow_mark(eqn, operands, context)
            return operands
        if name in PRINTS:
            values.judge(Sink.ESCAPE, context.stack, "print", _tensors(operands))
            return []
        if eqn.effects and not eqn.outvars and not any(inner_jaxprs(eqn)):
            return []
        if loops.calls_host(eqn):
            raise CannotReplay(name)
        if (
            name == "convert_element_type"
            and _is_plain_infinity(operands[0])
            and is_float(eqn.outvars[0].aval)
        ):
            # JAX casts a plain number wherever it likes. What the infinity is for shows where it is used.
            return [literal_slot(evaluate(eqn, [operands[0].array])[0])]
        if any(operand.is_filler for operand in operands):
            return _fill(eqn, operands, context, at)
        return self.compute(eqn, operands, context, at)

    def compute(self, eqn: Any, operands: list[Slot], context: Context, at: Iteration) -> list[Slot]:
        name = eqn.primitive.name
        results = [slot_of(array) for array in evaluate(eqn, [operand.array for operand in operands])]
        # JAX lists a select's cases by the value of the condition, so the false one is first.
        is_where = name == "select_n" and len(operands) == 3
        order = [0, 2, 1] if is_where else range(len(operands))
        inputs = [operands[index].value for index in order]
        shapes = [operands[index].array.shape for index in order]
        if name == "integer_pow":
            inputs.append(Value(float(eqn.params["y"])))
            shapes.append(())

        def in_float64(stand_ins: list[Any]) -> list[Any]:
            arrays = [stand_ins[index] for index in order]
            for index, (operand, var) in enumerate(zip(operands, eqn.invars, strict=True)):
                if arrays[index] is None:
                    arrays[index] = operand.array.astype(np.float64) if is_float(var.aval) else operand.array
            return evaluate(eqn, arrays, np.dtype(np.float64))

        shown = "select" if name == "select_n" and not is_where else name
        outputs = [result.value for result in results]
        passes_on = any(not (operand.is_finite or operand.value.is_from_gradient) for operand in operands)
        values.observe(place_of(shown, context, at, passes_on), inputs, outputs, rerun_by(shapes, in_float64))
        self._follow_training(eqn, operands, results, context)
        return results

    def _follow_mark(self, eqn: Any, operands: list[Slot], context: Context) -> None:
        kind, site = mark_of(eqn)
        if kind == WEIGHTS and not context.is_differentiated:
            self.training.begin(site, operands, context.stack)
        elif kind == LOSS and not context.is_differentiated:
            training.loss_seen(operands[0].value, operands[0].scale, context.stack)

    def _follow_training(self, eqn: Any, operands: list[Slot], results: list[Slot], context: Context) -> None:
        name = eqn.primitive.name
        if not results:
            return
        result = results[0]
        result.is_from_model = context.is_differentiated and not context.is_transposed
        # What a model returns and is given again, as running statistics are, is its buffer.
        for state in (operand for operand in operands if operand.is_state and result.is_from_model):
            state.is_state = False
            values.judge(Sink.BUFFER, context.stack, "update", [state.value])
        result.is_differentiated = context.is_differentiated and any(
            operand.is_differentiated or operand.is_weight for operand in operands
        )
        if (
            name == "mul"
            and result.is_differentiated
            and not result.array.ndim
            and is_float(eqn.outvars[0].aval)
        ):
            result.scale = next((float(o.array) for o in operands if not o.is_differentiated), 0)
        elif context.is_differentiated or context.is_transposed:
            if context.is_transposed and result.array.dtype == np.float16 and np.isinf(result.array).any():
                training.half_gradient_overflowed()
        elif name in ("add", "sub") and any(operand.is_weight for operand in operands):
            if not result.is_finite:
                training.weight_moved(result.value, context.stack)
            result.is_weight = result.is_finite and operands[0].is_weight  # a decay may precede the update
        elif name in TESTS and not operands[0].is_finite and not context.tests_for_itself:
            training.tensor_tested(operands[0].value, context.stack)


def _fill(eqn: Any, operands: list[Slot], context: Context, at: Iteration) -> list[Slot]:
    """A median is NaN if any element is, by a select. That NaN takes the element's origin."""
    arrays = evaluate(eqn, [operand.array for operand in operands])
    if len(operands) == 1:
        return [filler_slot(array) for array in arrays]
    results = [slot_of(array) for array in arrays]
    inputs = [operand.value for operand in operands]
    values.observe(place_of("select", context, at), inputs, [result.value for result in results], None)
    return results


def _is_plain_infinity(slot: Slot) -> bool:
    return slot.is_literal and bool(np.isinf(slot.array))


def _tensors(slots: Sequence[Slot]) -> list[Value]:
    return [slot.value for slot in slots if not slot.is_literal]
