"""The order in which a replay goes through a jaxpr, its calls, branches and loops."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from whynan._core import MAX_REPLAYED_ITERATIONS
from whynan._jax.context import Context
from whynan._jax.internals import core, scan_counts
from whynan._jax.jaxprs import CALLS, last_reads, live_eqns, opened

Iteration = tuple[int, ...]
T = TypeVar("T")  # an array, with what the replay knows of it

IDENTITIES = {
    *("copy", "stop_gradient", "optimization_barrier", "name", "device_put"),
    *("sharding_constraint", "reshard", "pvary", "pcast"),
}


class CannotReplay(Exception):
    """The op would change the program's state, or needs what a replay does not have."""


class Stack(Protocol[T]):
    """One output of a scan, which gets a row in each iteration."""

    def put(self, index: int, row: T) -> None: ...
    def whole(self, context: Context) -> T: ...


class Walker(abc.ABC, Generic[T]):
    @abc.abstractmethod
    def apply(self, eqn: Any, operands: list[T], context: Context, at: Iteration) -> list[T]: ...
    @abc.abstractmethod
    def array_of(self, tensor: T) -> Any: ...
    @abc.abstractmethod
    def captured(self, const: Any) -> T: ...
    @abc.abstractmethod
    def literal(self, literal: Any) -> T: ...
    @abc.abstractmethod
    def row(self, whole: T, index: int, context: Context) -> T: ...
    @abc.abstractmethod
    def stack_for(self, aval: Any) -> Stack[T]: ...
    @abc.abstractmethod
    def chosen(self, takes_new: Any, new: T, old: T, context: Context) -> T: ...

    def iterate(
        self, loop: Any, body: Any, turn: int, arguments: list[T], context: Context, at: Iteration
    ) -> list[T]:
        return self.run(body, arguments, context, at)

    def branch(self, cond: Any, taken: Any, operands: list[T], context: Context, at: Iteration) -> list[T]:
        return self.run(taken, operands[1:], context, at)

    def loop_ended(self, outcome: T, context: Context) -> None:
        return

    def run(self, closed: Any, arguments: Sequence[T], context: Context, at: Iteration) -> list[T]:
        jaxpr = opened(closed)
        tensors = self.bind(closed, arguments)
        for eqn, dead in zip(live_eqns(jaxpr), last_reads(jaxpr), strict=True):
            results = self.apply(eqn, self.read(tensors, eqn.invars), context.of(eqn), at)
            tensors.update(zip(eqn.outvars, results, strict=True))
            for var in dead:
                del tensors[var]
        return self.read(tensors, jaxpr.outvars)

    def bind(self, closed: Any, arguments: Sequence[T]) -> dict[Any, T]:
        jaxpr = opened(closed)
        consts = [self.captured(const) for const in getattr(closed, "consts", ())]
        return dict(zip(jaxpr.constvars + jaxpr.invars, [*consts, *arguments], strict=True))

    def read(self, tensors: dict[Any, T], atoms: Sequence[Any]) -> list[T]:
        return [tensors[atom] if isinstance(atom, core.Var) else self.literal(atom) for atom in atoms]

    def enter(self, eqn: Any, operands: list[T], context: Context, at: Iteration) -> list[T] | None:
        """None if the equation is no call, branch or loop."""
        name = eqn.primitive.name
        if name in CALLS:
            return self.run(eqn.params[CALLS[name]], operands, context, at)
        if name == "cond":
            branches = eqn.params["branches"]
            index = min(max(int(self.array_of(operands[0])), 0), len(branches) - 1)
            return self.branch(eqn, branches[index], operands, context, at)
        if name == "scan":
            return self._scan(eqn, operands, context, at)
        return self._while(eqn, operands, context, at) if name == "while" else None

    def _scan(self, eqn: Any, operands: list[T], context: Context, at: Iteration) -> list[T]:
        params = eqn.params
        first, carried = scan_counts(eqn)
        consts, carry = operands[:first], operands[first : first + carried]
        stacks = [self.stack_for(var.aval) for var in eqn.outvars[carried:]]
        for turn, index in enumerate(range(params["length"])[:: -1 if params["reverse"] else 1]):
            rows = [self.row(whole, index, context) for whole in operands[first + carried :]]
            results = self.iterate(eqn, params["jaxpr"], turn, consts + carry + rows, context, (*at, index))
            carry = results[:carried]
            for stack, row in zip(stacks, results[carried:], strict=True):
                stack.put(index, row)
        return carry + [stack.whole(context) for stack in stacks]

    def _while(self, eqn: Any, operands: list[T], context: Context, at: Iteration) -> list[T]:
        params = eqn.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        test, body, carry = params["cond_jaxpr"], params["body_jaxpr"], operands[second:]
        for turn in range(MAX_REPLAYED_ITERATIONS):
            (outcome,) = self.iterate(eqn, test, turn, operands[:first] + carry, context, (*at, turn))
            goes_on = self.array_of(outcome)
            if not goes_on.any():
                self.loop_ended(outcome, context)
                return carry
            results = self.iterate(eqn, body, turn, operands[first:second] + carry, context, (*at, turn))
            if not goes_on.all():  # under vmap, the cases that have finished keep their values
                results = [
                    self.chosen(_leading(goes_on, self.array_of(new)), new, old, context)
                    for new, old in zip(results, carry, strict=True)
                ]
            carry = results
        raise CannotReplay("while")


def _leading(flags: Any, array: Any) -> Any:
    return np.reshape(flags, flags.shape + (1,) * (array.ndim - flags.ndim))
