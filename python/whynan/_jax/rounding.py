"""Chooses the calls whose rounding is followed, and keeps what the shadow knows with the program's arrays."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from whynan._core import Level, RoundingSink, recorder, xla_samples
from whynan._jax import costs, devices, programs
from whynan._jax.context import Context, live_context
from whynan._jax.devices import Record, record_of
from whynan._jax.follower import Follower, place_for
from whynan._jax.internals import Array, concrete, core, jax, own_work
from whynan._jax.jaxprs import is_float, stored
from whynan._jax.programs import Program
from whynan._jax.slots import host_copy
from whynan._patches import is_interruption
from whynan._shadow import Shadow, TooLargeError, Traced, repeats

# The default level skips a call that would take more than this, which is about a second.
_MAX_WORK = 250_000
# It then rests until the program has done this many times the work of the sample.
_REST_PER_WORK = 100
# A program may read nothing for long. Calls that take this much are then a pass, so that the sample ends.
_WORK_OF_PASS = 20_000
# Such a pass ends only this much later, so that the program can still pick out a result and read it.
_WORK_TO_READ = 2000


class Rounding:
    def __init__(self, level: Level) -> None:
        self._level = level
        self._shadow = Shadow(level, self.forget)
        self._considered: weakref.WeakKeyDictionary[Program, costs.Cost | None] = weakref.WeakKeyDictionary()
        self._compiled: set[Hashable] = set()
        self._seen: weakref.WeakSet[Context] = weakref.WeakSet()
        self._contexts: dict[object, Context] = {}
        self._work_of_sample = 0
        self._work_of_pass = 0
        self._has_done_pass = False
        self.holds_values = False

    def consider(self, program: Program) -> None:
        """Before a program's first call, decides whether its calls are sampled."""
        if self._level is Level.sentinel or program in self._considered:
            return
        self._considered[program] = None
        try:
            cost = costs.cost_of(program.jaxpr)
        except Exception as error:  # also at a symbolic size; the call must still get its probes
            if is_interruption(error):
                raise
            return xla_samples.set_sampled(program.number, False, costs.Cost().unwatched_work)
        self._considered[program] = cost
        work = cost.work + min(program.ops, cost.ops) * costs.NEW_OP + self._compile_work(cost)
        is_sampled = _can_round(program, cost) and self._has_room(cost, cost.ops, work)
        return xla_samples.set_sampled(program.number, is_sampled, cost.unwatched_work)

    def forget(self) -> None:
        self.holds_values = False
        devices.forget_shadows()

    def after_call(self, results: list[Any], given: Any) -> None:
        """On the CPU, where the check at the end of a sampled call has copied its inputs and outputs."""
        samples = xla_samples.take()
        program = programs.by_number.get(samples[0][0]) if len(samples) == 1 else None
        if program is None or len(results) != len(program.jaxpr.outvars):
            return
        if self._rests_before(program):
            return
        arrays = program.arrays_in(samples[0][1])
        leaves = jax.tree_util.tree_leaves(given)
        outputs = [results[index] for index in program.outputs]
        with self._turn() as has_turn:
            # Another thread's call may have left the sample.
            if has_turn and all(map(_may_hold, outputs[:1], arrays[len(program.inputs) :])):
                ends = [*_arguments(program, leaves, arrays), *outputs]
                records = [record_of(end) if isinstance(end, Array) else Record() for end in ends]
                self._follow(program, live_context(program.contexts), arrays, records)

    def after_summary(
        self, program: Program, context: Context, arrays: Sequence[Any], records: Sequence[Record]
    ) -> None:
        """On another device. It has the inputs that a replay needs, and then the outputs."""
        if self._rests_before(program):
            return
        with self._turn() as has_turn:
            if has_turn:
                self._follow(program, context, list(map(host_copy, arrays)), records)

    def judge_result(self, array: Any) -> None:
        self._judge(RoundingSink.RESULT, array)

    def judge_loss(self, loss: Any) -> None:
        self._judge(RoundingSink.LOSS, concrete(loss))

    def judge_gradients(self, gradients: Any) -> None:
        arrays = map(concrete, jax.tree_util.tree_leaves(gradients)) if self.holds_values else ()
        if followed := [array for array in arrays if _is_inexact(array)]:
            with self._turn() as has_turn:
                if has_turn:
                    self._shadow.judge_gradients([self._traced(array) for array in followed])

    def _judge(self, sink: RoundingSink, array: Any) -> None:
        if self.holds_values and _is_inexact(array):
            with self._turn() as has_turn:
                if has_turn:
                    self._shadow.judge(
                        sink, place_for("item", live_context(self._contexts)), self._traced(array)
                    )
                    self._note_work(costs.CALL)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[bool]:
        with own_work(), np.errstate(all="ignore"), self._shadow.turn() as has_turn:
            yield has_turn
        if has_turn and self._shadow.ops_to_rest:
            # A compiled op is so fast beside its replay that a rest of so many ops would be too short.
            xla_samples.rest(self._work_of_sample * _REST_PER_WORK)
            self._shadow.ops_to_rest = self._work_of_sample = self._work_of_pass = 0
            self._has_done_pass = False

    def _rests_before(self, program: Program) -> bool:
        cost = self._considered.get(program)
        if not self._has_done_pass or cost is None:
            return False
        if self._work_of_pass + cost.work + self._compile_work(cost) < _WORK_TO_READ:
            return False
        self._has_done_pass = False
        with self._turn() as has_turn:
            if has_turn:
                self._shadow.note_pass()
        return not self._work_of_sample

    def _traced(self, array: Any) -> Traced:
        return Traced(host_copy(array), record_of(array).shadow if isinstance(array, Array) else None)

    def _has_room(self, cost: costs.Cost, ops: int, work: int) -> bool:
        # The shadow's own replay needs the rest of the memory.
        fits = cost.peak_bytes + ops * costs.BYTES_OF_OP <= self._shadow.bytes // 2
        return fits and (work <= _MAX_WORK or self._shadow.is_unlimited)

    def _compile_work(self, cost: costs.Cost) -> int:
        return sum(work for op, work in cost.compiles.items() if op not in self._compiled)

    def _note_work(self, work: int) -> None:
        self._shadow.note_work(work)
        self._work_of_sample += work
        self._work_of_pass += work

    def _follow(
        self, program: Program, context: Context, arrays: list[Any], records: Sequence[Record]
    ) -> None:
        if (cost := self._considered.get(program)) is None:
            return
        follower = Follower(self._shadow, self._traced, lambda ops, work: self._has_room(cost, ops, work))
        try:
            self._replay(follower, program, context, arrays, records)
        except Exception as error:
            if is_interruption(error):
                raise
            xla_samples.set_sampled(program.number, False, cost.unwatched_work)
            if not isinstance(error, TooLargeError):
                recorder.unwatched(f"the rounding in a JAX function ({type(error).__name__})", False)
        new_ops = 0 if context in self._seen else min(program.ops, cost.ops)
        self._note_work(costs.CALL + follower.work + new_ops * costs.NEW_OP + self._compile_work(cost))
        self._seen.add(context)
        self._compiled.update(cost.compiles)
        if self._work_of_pass >= _WORK_OF_PASS:
            self._work_of_pass, self._has_done_pass = 0, True

    def _replay(
        self,
        follower: Follower,
        program: Program,
        context: Context,
        arrays: list[Any],
        records: Sequence[Record],
    ) -> None:
        jaxpr, count = program.jaxpr, len(program.inputs)
        inputs = [
            Traced(array, record.shadow) for array, record in zip(arrays[:count], records, strict=False)
        ]
        given = dict(zip(program.inputs, inputs, strict=True))
        arguments = [
            given.get(index) or Traced(program.stand_in(index)) for index in range(len(jaxpr.invars))
        ]
        if program.ops == 1 and [jaxpr.outvars[index] for index in program.outputs] == jaxpr.eqns[0].outvars:
            follower.known = dict(zip(jaxpr.eqns[0].outvars, arrays[count:], strict=True))
        with self._shadow.holding_sinks() as sinks:
            results = follower.run(core.ClosedJaxpr(jaxpr, program.consts), arguments, context, ())
        follower.end_backward()

        outputs = [results[index] for index in program.outputs]
        pairs = list(zip(outputs, arrays[count:], strict=True))
        # XLA may keep more digits than the replay. Of a training step, only the metrics are free of noise.
        is_repeated = bool(sinks or follower.gradients) and all(
            repeats(output.data, real) for output, real in pairs if real.size == 1 or not follower.has_loss
        )
        for output, real in pairs:
            output.data = real
        for record, end in zip(records, inputs + outputs, strict=True):
            record.shadow = end.value
        self.holds_values = True
        for sink, place, tensor in sinks:
            if is_repeated or tensor in outputs:
                self._shadow.judge(sink, place, tensor)
        if is_repeated and follower.gradients:
            self._shadow.judge_gradients(follower.gradients)


def _can_round(program: Program, cost: costs.Cost) -> bool:
    """Not if it only works on integers, or only draws random numbers, as a model's `init` does."""
    jaxpr = program.jaxpr
    if any(is_float(var.aval) for var in (*jaxpr.constvars, *(jaxpr.invars[i] for i in program.inputs))):
        return not costs.draws_numbers(jaxpr)
    return not cost.draws and any(is_float(var.aval) for var in jaxpr.outvars)


def _is_inexact(array: Any) -> bool:
    shadow = record_of(array).shadow if isinstance(array, Array) else None
    return shadow is not None and shadow.is_inexact


def _may_hold(leaf: Any, content: Any) -> bool:
    if not isinstance(leaf, Array):
        return False
    aval = stored(leaf.aval)
    if (aval.shape, aval.dtype) != (content.shape, content.dtype):
        return False
    return leaf.is_deleted() or not is_float(aval) or host_copy(leaf).tobytes() == content.tobytes()


def _arguments(program: Program, leaves: list[Any], contents: list[Any]) -> list[Any]:
    """For each input, the array that the program gave, or None. Static arguments are among the `leaves`."""
    invars = program.jaxpr.invars
    if len(leaves) == len(invars):
        return [leaves[index] for index in program.inputs]
    known = dict(zip(program.inputs, contents, strict=False))
    arrays = [leaf for leaf in reversed(leaves) if isinstance(leaf, Array)]
    found = {}
    for index, var in enumerate(invars):
        is_alike = bool(arrays) and (arrays[-1].shape, arrays[-1].dtype) == (var.aval.shape, var.aval.dtype)
        if is_alike and (index not in known or _may_hold(arrays[-1], known[index])):
            found[index] = arrays.pop()
    return [None if arrays else found.get(index) for index in program.inputs]
