"""Runs a model step by step, into its branches, loops and functions, and shows each step to an observer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from whynan._core import MAX_REPLAYED_ITERATIONS, Plan, Step, StepKind
from whynan._onnxruntime.kernels import Kernels
from whynan._onnxruntime.model import Model
from whynan._onnxruntime.slots import Inputs, Slot
from whynan._onnxruntime.tracer import Iteration, Move


class Observer(Protocol):
    """`load`, `run` and `move` do the step again."""

    def loaded(self, name: str, slot: Slot, load: Callable[[], Slot]) -> None: ...
    def ran(
        self,
        step: Step,
        at: Iteration,
        inputs: Inputs,
        outputs: list[Slot],
        run: Callable[[Inputs], list[Slot]],
    ) -> None: ...
    def loop_tested(self, step: Step, condition: Slot) -> None: ...
    def moved(
        self, step: Step, at: Iteration, op: str, inputs: list[Slot], output: Slot, move: Move
    ) -> None: ...


class Interpreter:
    def __init__(self, model: Model, kernels: Kernels, tracer: Observer) -> None:
        self._model = model
        self._kernels = kernels
        self._tracer = tracer
        self._iterations = 0
        self.nodes_run = 0
        self.scopes: list[dict[str, Slot]] = []  # after a failure, they hold what was live then
        self.node = ""  # the one that is running

    def run(self, feeds: dict[str, Slot], fetches: Sequence[str]) -> list[Slot | None]:
        """Nodes that the fetches do not need can do no harm, and are left out."""
        self._program = self._model.program()
        plan = self._program.main
        needed = set(fetches)
        steps = []
        for step in reversed(plan.steps):
            if needed.intersection(step.outputs):
                needed.update(step.inputs, step.captures)
                needed.discard("")
                steps.append(step)
        return self._run_plan(plan, dict(feeds), (), steps[::-1], fetches)

    def _run_plan(
        self, plan: Plan, scope: dict[str, Slot], at: Iteration, steps: list[Step], results: Sequence[str]
    ) -> list[Slot | None]:
        stored = plan.stored

        def read(name: str) -> Slot | None:
            if name not in scope and name in stored:
                load = partial(self._kernels.load, name, stored[name])
                scope[name] = slot = load()
                slot.is_stored = True
                self._tracer.loaded(name, slot, load)
            return scope.get(name)

        self.scopes.append(scope)
        for step in steps:
            self.node = step.name
            self.nodes_run += 1
            inputs = [read(name) for name in step.inputs]
            captures = {name: slot for name in step.captures if (slot := read(name))}
            outputs = self._run_step(step, inputs, captures, at)
            scope.update(
                (name, slot) for name, slot in zip(step.outputs, outputs, strict=False) if name and slot
            )
            for name in step.last_uses:
                scope.pop(name, None)
        self.scopes.pop()
        return [read(name) for name in results]

    def _call(self, body: Plan, arguments: Inputs, captures: dict[str, Slot], at: Iteration) -> list[Any]:
        scope = {name: slot for name, slot in captures.items() if name not in body.stored}
        scope.update((name, slot) for name, slot in zip(body.inputs, arguments, strict=False) if slot)
        return self._run_plan(body, scope, at, body.steps, body.outputs)

    def _run_step(self, step: Step, inputs: list[Any], captures: dict[str, Slot], at: Iteration) -> Inputs:
        kind = step.kind
        if kind is StepKind.IF:
            return self._call(step.bodies[0 if inputs[0].data.item() else 1], [], captures, at)
        if kind is StepKind.CALL:
            return self._call(step.bodies[0], inputs, {}, at)
        if kind is not StepKind.NODE:
            outputs = (self._loop if kind is StepKind.LOOP else self._scan)(step, inputs, captures, at)
            if outputs is not None:
                return outputs
        inputs = [*inputs, *map(captures.get, step.captures)]
        run = partial(self._kernels.run, self._program, step)
        results = run(inputs)
        self._tracer.ran(step, at, inputs, results, run)
        given = iter(results)
        return [next(given) if name else None for name in step.outputs]

    def _loop(self, step: Step, inputs: list[Any], captures: dict[str, Slot], at: Iteration) -> Inputs | None:
        """None if it has no iteration: only the runtime knows the shapes of its outputs then."""
        limit, condition, *state = inputs
        condition = condition or Slot(np.array(True), "tensor(bool)")
        rows = []
        for index in range(limit.data.item()) if limit else itertools.count():
            if not condition.data.item():
                self._tracer.loop_tested(step, condition)
                break
            counter = Slot(np.array(index, np.int64), "tensor(int64)")
            condition, *results = self._iterate(step, [counter, condition, *state], captures, (*at, index))
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        stacked = [self._stack(step, at, list(column), 0) for column in zip(*rows, strict=True)]
        return [*state, *stacked] if rows else None

    def _scan(self, step: Step, inputs: list[Any], captures: dict[str, Slot], at: Iteration) -> Inputs | None:
        def listed(attribute: str) -> Any:
            return step.integers(attribute) or itertools.repeat(0)

        (count,) = step.integers("num_scan_inputs")
        state = inputs[:-count]
        scanned = list(
            zip(inputs[-count:], listed("scan_input_axes"), listed("scan_input_directions"), strict=False)
        )
        rows = []
        for index in range(scanned[0][0].data.shape[scanned[0][1]]):
            slices = []
            for slot, axis, is_reversed in scanned:
                take = partial(_take, -1 - index if is_reversed else index, axis)
                slices.append(self._move(step, (*at, index), "slice", [slot], take))
            results = self._iterate(step, [*state, *slices], captures, (*at, index))
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        columns = zip(
            zip(*rows, strict=True),
            listed("scan_output_axes"),
            listed("scan_output_directions"),
            strict=False,
        )
        stacked = [
            self._stack(step, at, list(column[:: -1 if back else 1]), axis) for column, axis, back in columns
        ]
        return [*state, *stacked] if rows else None

    def _iterate(self, step: Step, arguments: Inputs, captures: dict[str, Slot], at: Iteration) -> list[Any]:
        self._iterations += 1
        if self._iterations > MAX_REPLAYED_ITERATIONS:
            raise RuntimeError(f"the loop {step.name} does not end")
        return self._call(step.bodies[0], arguments, captures, at)

    def _stack(self, step: Step, at: Iteration, slots: list[Slot], axis: int) -> Slot:
        return self._move(step, at, "stack", slots, partial(np.stack, axis=axis))

    def _move(self, step: Step, at: Iteration, op: str, slots: list[Slot], move: Move) -> Slot:
        moved = Slot(move([slot.data for slot in slots]), slots[0].type)
        self._tracer.moved(step, at, op, slots, moved, move)
        return moved


def _take(index: int, axis: int, arrays: list[Any]) -> Any:
    return np.asarray(arrays[0].take(index, axis))
