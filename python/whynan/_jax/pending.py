"""Calls whose summaries have not been read yet. Python runs ahead of them, and they are judged in order."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from whynan._core import recorder, training, values, xla_calls, xla_samples
from whynan._jax import programs, summaries
from whynan._jax.calls import Calls
from whynan._jax.context import Context, live_context
from whynan._jax.devices import Record, record_of, uses_reductions
from whynan._jax.internals import Params, jax, own_work, thread
from whynan._jax.internals.arrays import before_deletion
from whynan._jax.internals.dispatch import Probed, wait_for
from whynan._jax.jaxprs import is_float, stored
from whynan._jax.programs import Program
from whynan._jax.rounding import Rounding
from whynan._jax.slots import on_host, slot_of
from whynan._jax.steps import JaxSteps
from whynan._patches import Patches, never_throw
from whynan._values import value_of

if TYPE_CHECKING:
    from whynan._session import Session

# A pending call keeps its inputs and outputs alive. The latest one may do so whatever their size.
_MAX_CALLS = 32
_MAX_BYTES = 1 << 30

_numbers = itertools.count(1)


@dataclass(eq=False)
class _Call:
    program: Program
    context: Context | None = None  # None until it is ready to be dispatched
    arrays: list[Any] = field(default_factory=list)  # the inputs that a replay needs, then the outputs
    records: list[Record] = field(default_factory=list)
    summary: Any = None
    number: int = 0
    is_urgent: bool = False
    afterwards: list[Callable[[], None]] = field(default_factory=list)


class Pending:
    current: Pending | None = None  # an executable may outlive a watch, and run in the next

    def __init__(self, session: Session, calls: Calls, rounding: Rounding, steps: JaxSteps) -> None:
        self._steps = steps
        self._session = session
        self._calls = calls
        self._rounding = rounding
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._callers_of_host: set[_Call] = set()  # that are running
        self.queue: collections.deque[_Call] = collections.deque()

    def attach(self, patches: Patches) -> None:
        Pending.current = self
        patches.callback(setattr, Pending, "current", None)
        before_deletion(patches, self.catch_up)

    def probed(self, params: Params) -> Probed:
        if programs.is_new(params["jaxpr"]):
            self.catch_up()  # a new program tells the recorder how it trains
        program, changed = programs.with_check(params)
        self._rounding.consider(program)
        never_throw(self._steps.consider)(program)
        if not uses_reductions():
            return Probed(changed, None)
        return Probed(changed, functools.partial(_run, program, changed["donated_invars"]))

    def run(
        self,
        program: Program,
        donated: Sequence[bool],
        args: Sequence[Any],
        dispatch: Callable[[], list[Any]],
    ) -> list[Any]:
        call = _Call(program)
        try:
            never_throw(self._prepare)(call, donated, args)
            *results, call.summary = dispatch()
            if call.context is not None:
                never_throw(self._add)(call, results)
        finally:
            self._callers_of_host.discard(call)
        return results

    def _prepare(self, call: _Call, donated: Sequence[bool], args: Sequence[Any]) -> None:
        program = call.program
        if program.calls_host:
            # A callback that reads an array must not wait for a call that is waiting for the callback.
            self._callers_of_host.add(call)
        self._settle_while(lambda _: bool(self._callers_of_host) or self._lacks_room(program))
        given = [args[index] for index in program.inputs]
        if len(args) != len(donated) or any(isinstance(a, jax.Array) and a.is_deleted() for a in given):
            return  # JAX is about to refuse them
        copies = self._copy([a for a, is_donated in zip(args, donated, strict=True) if is_donated])
        for index, array in zip(program.inputs, given, strict=True):
            if isinstance(array, jax.Array):
                call.arrays.append(copies.get(id(array), array))
                call.records.append(record_of(array))
                continue
            with np.errstate(all="ignore"):  # a copy, since the program may fill it again
                call.arrays.append(np.array(array, stored(program.jaxpr.invars[index].aval).dtype, order="C"))
            call.records.append(Record())
            call.is_urgent |= not value_of(call.arrays[-1]).is_finite()  # NumPy's latest error explains it
        call.context = live_context(program.contexts)

    def _lacks_room(self, program: Program) -> bool:
        held = sum(call.program.bytes for call in tuple(self.queue))
        return len(self.queue) >= _MAX_CALLS or held + program.bytes > _MAX_BYTES

    def _copy(self, donated: list[Any]) -> dict[int, Any]:
        """On their device, by each array's id. The pending calls then hold these in place of the arrays."""
        arrays = [array for array in donated if isinstance(array, jax.Array) and not array.is_deleted()]
        if not arrays:
            return {}
        with own_work():
            copies = dict(zip(map(id, arrays), jax.device_put(arrays, may_alias=False), strict=True))
        with self._lock:
            for call in self.queue:
                call.arrays = [copies.get(id(array), array) for array in call.arrays]
        return copies

    def _add(self, call: _Call, results: list[Any]) -> None:
        outputs = [results[index] for index in call.program.outputs]
        records = list(map(record_of, outputs))
        call.arrays += outputs
        call.records += records
        with jax.transfer_guard("allow"):
            call.summary.copy_to_host_async()
        if self._callers_of_host:
            wait_for(call.summary)
        with self._lock:
            call.number = next(_numbers)
            self.queue.append(call)
        for record in records:
            record.call = call.number
        is_urgent = call.is_urgent or self._session.may_stop
        self._settle_while(lambda first: is_urgent or first.summary.is_ready())
        self._session.stop_if_faulty()

    def is_clean(self, array: Any) -> bool:
        """Whether it is known to do no harm. This waits for no later call than the one that gave it."""
        record = record_of(array)
        self._settle_while(lambda first: first.number <= record.call)
        return bool(record.call) and not record.may_have_origins

    def in_turn(self, work: Callable[[], None]) -> None:
        """Does it once the calls so far have been judged, and does not wait for them."""
        with self._lock:
            if self.queue:
                return self.queue[-1].afterwards.append(work)
        return work()

    def catch_up(self) -> None:
        self._settle_while(lambda _: True)

    def _settle_while(self, is_due: Callable[[_Call], bool]) -> None:
        if self._process != os.getpid():  # a forked child has no device to finish them
            self._process, self._lock = os.getpid(), threading.RLock()
            self.queue.clear()
        while not thread.is_ours and (call := self._first()) and is_due(call):
            has_run = wait_for(call.summary) is not None
            with self._lock:
                if self._first() is call:
                    try:
                        if has_run:
                            self._judge(call)
                        for work in call.afterwards:
                            work()
                    finally:
                        self.queue.popleft()  # only now, so that other threads wait for its verdict

    def _first(self) -> _Call | None:
        try:
            return self.queue[0]
        except IndexError:  # another thread may empty it at any time
            return None

    def _judge(self, call: _Call) -> None:
        program = call.program
        with own_work():
            summary, losses = summaries.split_losses(np.asarray(call.summary), len(program.losses))
            largest = summaries.largest_if_finite(summary, len(program.telling))
            if largest is not None and not _needs_values(call):
                xla_calls.passed(program.number, [record.home for record in call.records], largest)
            elif obstacle := _why_out_of_reach(call.arrays):
                recorder.unwatched(f"a suspect JAX call whose arrays {obstacle}", True)
            else:
                self._examine(call, summaries.probe_stand_ins(summary, len(program.telling)))
        self._steps.after_summary(program, losses, call.arrays, call.records)
        if call.context and xla_samples.is_sampled(program.number) and not _why_out_of_reach(call.arrays):
            self._rounding.after_summary(program, call.context, call.arrays, call.records)

    def _examine(self, call: _Call, probes: list[Any]) -> None:
        slots = [
            slot_of(on_host(a), record.home) for a, record in zip(call.arrays, call.records, strict=True)
        ]
        xla_calls.check(call.program.number, [*(slot.value for slot in slots), *map(value_of, probes)])
        self._calls.finish(context=call.context)
        for slot, record in zip(slots, call.records, strict=True):
            values.identify(slot.value)
            record.may_have_origins = slot.value.has_origins or not slot.is_finite


def _run(
    program: Program, donated: Sequence[bool], args: Sequence[Any], dispatch: Callable[[], list[Any]]
) -> list[Any]:
    return Pending.current.run(program, donated, args, dispatch) if Pending.current else dispatch()[:-1]


def _needs_values(call: _Call) -> bool:
    """Though all is finite. One op may have erased a bad input, and any call may read what a NaN decided."""
    program = call.program
    return (bool(program.gradients) and training.is_undecided()) or any(
        record.may_have_origins and (program.is_one_op or not is_float(program.jaxpr.invars[index].aval))
        for index, record in zip(program.inputs, call.records, strict=False)
    )


def _why_out_of_reach(arrays: list[Any]) -> str:
    for array in arrays:
        if isinstance(array, jax.Array) and array.is_deleted():
            return "were deleted before its replay"
        if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
            return "are spread over several processes; run it in one to find the cause"
    return ""
