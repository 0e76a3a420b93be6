"""After each compiled call: replays it if the check at its end found it suspect."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from whynan._core import Outcome, Trial, Trip, recorder, training, values, xla_calls, xla_samples
from whynan._jax import programs
from whynan._jax.context import Context, live_context
from whynan._jax.internals import Array, core, own_work
from whynan._jax.interpreter import Interpreter
from whynan._jax.ops import place_of
from whynan._jax.programs import Program
from whynan._jax.rounding import Rounding
from whynan._jax.slots import Slot, held_slot, literal_slot, slot_of
from whynan._jax.training import Training
from whynan._jax.walker import CannotReplay
from whynan._replay import Replay

if TYPE_CHECKING:
    from whynan._session import Session

# A function of so few ops is replayed every time.
_FEW_OPS = 8


class Calls:
    def __init__(self, session: Session, gradients: Training, rounding: Rounding) -> None:
        self._session = session
        self._training = gradients
        self._rounding = rounding
        self._lock = threading.RLock()

    def after_call(self, results: list[Any], given: Any) -> None:
        if xla_calls.has_suspects():
            self.finish(results)
            self._session.stop_if_faulty()
        if xla_samples.has_any():
            self._rounding.after_call(results, given)

    def finish(self, results: Sequence[Any] = (), context: Context | None = None) -> None:
        """Deals with every suspect so far. With no `context`, they were called from where this thread is."""
        with self._lock:
            for number, contents, homes, tripped in xla_calls.take_suspects():
                program = programs.by_number.get(number)
                if program is None:
                    recorder.unwatched("calls of a JAX function that was gone before its replay", True)
                    continue
                where = context or live_context(program.contexts)
                with own_work():
                    outputs = self._examine(program, where, contents, homes, tripped)
                    _follow_copies(program, outputs, results)

    def _examine(
        self, program: Program, context: Context, contents: list[bytes], homes: list[int], tripped: list[Trip]
    ) -> list[Slot]:
        avals = program.ends
        slots = [slot_of(*pair) for pair in zip(program.arrays_in(contents), homes, strict=True)]
        count = len(program.inputs)
        self._training.expect(program.gradients)
        inputs = [_as_argument(slot, aval, context) for slot, aval in zip(slots[:count], avals, strict=False)]
        for slot in inputs if program.bad_state else ():
            slot.is_state = not slot.is_finite and hash(slot.array.tobytes()) in program.bad_state
        outputs = slots[count:]
        is_decisive = (
            bool(program.gradients) and self._training.is_undecided and all(o.is_finite for o in outputs)
        )
        twins: list[Slot] = []
        outcome = program.compiled.examine(
            place_of(program.name, context, ()),
            [slot.value for slot in inputs],
            [slot.value for slot in outputs],
            partial(self._replay, program, inputs, context, twins),
            is_decisive or program.ops <= _FEW_OPS,
            tripped,
            is_flagged=True,
        )
        if outcome is Outcome.STOOD_IN:
            self._training.count(program.gradients)
            self._training.end(program.gradients, program.updates)
        elif program.gradients and outcome is Outcome.EXPLAINED:
            program.bad_state = {
                hash(output.array.tobytes())
                for output, twin in zip(outputs, twins, strict=True)
                if twin.is_from_model and not output.is_finite
            }
            training.call_returned([twin.value for twin in twins])
            if all(twin.is_finite or not twin.value.is_from_gradient for twin in twins):
                self._training.end(program.gradients, program.updates)
        return outputs

    def _replay(
        self, program: Program, inputs: list[Slot], context: Context, twins: list[Slot], _: Trial
    ) -> Replay:
        """Fills `twins` too."""
        given = dict(zip(program.inputs, inputs, strict=True))
        interpreter = Interpreter(self._training)
        try:
            arguments = [
                given.get(i) or slot_of(program.stand_in(i)) for i in range(len(program.jaxpr.invars))
            ]
            results = interpreter.run(core.ClosedJaxpr(program.jaxpr, program.consts), arguments, context, ())
        except Exception as error:
            return Replay(obstacle=f"at {error}" if isinstance(error, CannotReplay) else type(error).__name__)
        twins[:] = [_as_tensor(results[index], context) for index in program.outputs]
        return Replay([twin.value for twin in twins], ops=interpreter.ops)


def _as_argument(slot: Slot, aval: Any, context: Context) -> Slot:
    slot.is_weight = xla_calls.is_weight(slot.value.home)
    if slot.is_finite:
        return slot
    values.identify(slot.value)
    if slot.value.has_origins:
        return slot
    # A Python number, such as the -jnp.inf in a call of jnp.where, arrives as an array with no past.
    if not slot.array.ndim and (aval.weak_type or np.isinf(slot.array)):
        return literal_slot(slot.array)
    values.introduce(context.stack, slot.value)
    return slot


def _as_tensor(slot: Slot, context: Context) -> Slot:
    if not slot.is_literal and (slot.is_finite or slot.value.has_origins):
        return slot
    tensor = slot_of(slot.array)
    values.observe(
        place_of("full" if slot.is_literal else "copy", context, ()), [slot.value], [tensor.value], None
    )
    return tensor


def _follow_copies(program: Program, outputs: list[Slot], results: Sequence[Any]) -> None:
    """XLA may have copied an output after the check, and a lone infinity cannot be known by its content."""
    if len(results) != len(program.jaxpr.outvars):
        return
    for index, output in zip(program.outputs, outputs, strict=True):
        if output.array.size == 1 and output.value.has_origins and isinstance(results[index], Array):
            result = held_slot(results[index])
            if result.array.tobytes() == output.array.tobytes():
                values.inherit(result.value, output.value)
