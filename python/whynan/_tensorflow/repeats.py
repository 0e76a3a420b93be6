"""Repeats a sampled call of a function op by op for the shadow, on variables of its own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from whynan._core import SHADOW_BYTES, RoundingSink
from whynan._core import tensorflow as native
from whynan._shadow import TooLargeError, Traced, repeats
from whynan._stacks import Line
from whynan._tensorflow import private
from whynan._tensorflow.compiled import new_variable, read_variable
from whynan._tensorflow.follower import FLOATS, SAME, Follower, has_hidden_effect
from whynan._tensorflow.interpreter import Interpreter, is_repeatable, run_alone
from whynan._tensorflow.nodes import all_ops
from whynan._tensorflow.tracing import Tracing

# In the shadow's units of work.
_WORK_OF_PLAN = 80  # for each op
_WORK_OF_OP = 8
_WORK_OF_VARIABLE = 40
# The limits of the default level.
_MAX_OPS = 4000
_MAX_WORK_OF_CALL = 200_000
_BYTES_OF_INPUTS = SHADOW_BYTES // 4
_BYTES_INSIDE = SHADOW_BYTES // 2
# Of a call's results and variables. Some are nothing but noise, such as the momentum of a bias before a norm.
_REPEATED_SHARE = 0.8

_DRAWS = ("Random", "TruncatedNormal", "Multinomial")
_NEED_NO_SITE = SAME | {"Const", "ReadVariableOp", "Shape", "AssignVariableOp"}


@dataclass
class Marks:
    """The tensors of a graph that a tape has met, by their op and their index."""

    losses: dict[Any, set[int]] = field(default_factory=dict)
    gradients: dict[Any, set[int]] = field(default_factory=dict)


def marks_on(graph: Any) -> Marks:
    return private.notes_on(graph).setdefault(Marks, Marks())  # type: ignore[no-any-return]


class Repeater(Interpreter):
    """For one function. Making it raises NotImplementedError for one that has to be left out."""

    def __init__(self, function: Any, follower: Follower, tracing: Tracing, caller: list[Line]) -> None:
        super().__init__(self._site_for)
        self._follower = follower
        self._graph = graph = function.graph
        self._tracing = tracing
        self._caller = caller
        self._constants: dict[Any, list[Any]] = {}
        self._last_uses: dict[Any, dict[Any, list[Any]]] = {}
        self._gradients: list[Traced] = []
        self._most_work = self._most_bytes = math.inf
        self._is_limited = not follower.shadow.is_unlimited
        self._is_planned = False
        ops = list(itertools.islice(all_ops(graph), _MAX_OPS + 1 if self._is_limited else None))
        self._op_count = len(ops)
        follower.note_work(_WORK_OF_OP * len(ops))
        if self._is_limited and (
            len(ops) > _MAX_OPS or max(map(_bytes_made_by, ops), default=0) > _BYTES_INSIDE
        ):
            raise TooLargeError("the function is too large for the default level")
        # XLA has generators of its own.
        self._draws_others = any(word in op.type for op in ops for word in _DRAWS) and _meets_xla(function)
        self._variables = {
            index: private.variable_type(given)
            for index, given in enumerate(graph.inputs)
            if given.dtype == tf.resource
        }
        can_repeat = all(map(is_repeatable, ops)) and not any(has_hidden_effect(op.type) for op in ops)
        has_floats = any(output.dtype in FLOATS for op in ops for output in op.outputs)
        if not can_repeat or not has_floats or not all(self._variables.values()):
            raise NotImplementedError("the function cannot be repeated, or need not be")

    def snapshot(self, arguments: Sequence[Any]) -> list[Any]:
        """Before the real call: its arguments, with each variable's content in the place of its handle."""
        if not self._is_planned:  # a read may copy, and an error would be logged
            self._expect_variables([(arguments[index], code) for index, code in self._variables.items()])
        inputs = list(arguments)
        for index, code in self._variables.items():
            inputs[index] = read_variable(arguments[index], code)
        floats = [given for given in inputs if given.dtype in FLOATS]
        if not all(map(self._follower.can_read, floats)):
            raise NotImplementedError("its inputs are on another device")
        self._expect_room(sum(math.prod(given.shape) * given.dtype.size for given in floats))
        return inputs

    def _expect_variables(self, variables: list[tuple[Any, int]]) -> None:
        size = 0
        for handle, code in variables:
            if not private.run_op("VarIsInitializedOp", [handle], (), 1)[0]:
                raise NotImplementedError("it initialises a variable")
            (shape,) = private.run_op("VariableShape", [handle], ("out_type", tf.int64), 1)
            size += math.prod(private.array_of(shape).tolist()) * tf.as_dtype(code).size
            self._expect_room(size)

    def _expect_room(self, size: int) -> None:
        if self._is_limited and size > _BYTES_OF_INPUTS:
            raise TooLargeError("its inputs are too large for the default level")

    def repeat(self, arguments: Sequence[Any], inputs: list[Any], results: Sequence[Any]) -> None:
        """After the real call. Its results and variables get what the shadow knows of their twins."""
        follower, shadow = self._follower, self._follower.shadow
        follower.note_work(_WORK_OF_VARIABLE * len(self._variables))
        if not self._is_planned:
            follower.note_work(_WORK_OF_PLAN * self._op_count)
            self._is_planned = True
        if self._is_limited:
            self._most_work = follower.work + _MAX_WORK_OF_CALL
            self._most_bytes = follower.live_bytes + _BYTES_INSIDE
        before = self._use_own_variables(arguments, inputs)
        try:
            with shadow.holding_sinks() as inner_sinks:
                twins = self.run(self._graph, inputs)
        finally:
            gradients, self._gradients = self._gradients, []

        # Each is what the program has, its twin, and where to keep what is known of it.
        ends: list[tuple[Any, Traced, Callable[[Any, Traced | None], None], Any]] = [
            (real, follower.traced(twin), follower.remember, real)
            for real, twin in zip(results, twins, strict=False)
            if follower.can_read(real) and follower.can_read(twin)
        ]
        for index, old in before.items():
            code, own = self._variables[index], inputs[index]
            twin = read_variable(own, code)
            if (content := follower.content_of(own, twin) or Traced(private.array_of(twin))) is not old:
                ends.append(
                    (read_variable(arguments[index], code), content, follower.hold_variable, arguments[index])
                )
        with np.errstate(all="ignore"):
            repeated = sum(repeats(twin.data, private.array_of(real)) for real, twin, *_ in ends)
        is_repeated = repeated >= _REPEATED_SHARE * len(ends)
        # With the same random numbers the two differ only by rounding, which the shadow is there to judge.
        if is_repeated or not self._draws_others:
            for real, twin, keep, owner in ends:
                array = private.array_of(real)
                is_inexact = (
                    twin.value is not None and twin.value.is_inexact and twin.data.shape == array.shape
                )
                keep(owner, Traced(array, twin.value) if is_inexact else None)
        if ends and is_repeated:
            for sink in inner_sinks:
                shadow.judge(*sink)
            if gradients:
                shadow.judge_gradients(gradients)

    def _use_own_variables(self, arguments: Sequence[Any], inputs: list[Any]) -> dict[int, Traced]:
        """Puts them in `inputs`. Gives the contents of those of floats."""
        follower = self._follower
        handles: dict[int, Any] = {}
        contents = {}
        for index in self._variables:
            handle, tensor = arguments[index], inputs[index]
            if id(handle) not in handles:
                handles[id(handle)] = new_variable(tensor)
                if tensor.dtype in FLOATS:
                    contents[index] = follower.content_of(handle, tensor) or Traced(private.array_of(tensor))
                    follower.remember(handles[id(handle)], contents[index])
            inputs[index] = handles[id(handle)]
        return contents

    def _run_op(
        self, op: Any, attributes: tuple[Any, ...], site: native.OpSite, inputs: list[Any], _: tuple[int, ...]
    ) -> list[Any]:
        op_type, follower = op.type, self._follower
        follower.note_work(1)
        if follower.work > self._most_work or follower.live_bytes > self._most_bytes:
            raise TooLargeError("the call is too large for the default level")
        if op_type in SAME:
            return inputs
        if op_type == "Const":
            if op not in self._constants:
                self._constants[op] = run_alone(op, inputs)
            return self._constants[op]
        outputs = private.run_op(op_type, inputs, attributes, len(op.outputs))
        follower.note_work(_WORK_OF_OP)
        follower.follow(op_type, inputs, attributes, outputs, site.place, is_replayed=True)
        return outputs

    def _note_end_of_loop(self, op: Any, test: Any) -> None:
        """The shadow follows the program's real decisions."""

    def _after(self, graph: Any, op: Any, results: dict[Any, list[Any]]) -> None:
        marks = marks_on(graph)
        for index in marks.losses.get(op, ()):
            if (loss := self._follower.inexact(results[op][index])) and loss.data.size == 1:
                self._follower.shadow.judge(RoundingSink.LOSS, self._site_at(op).place, loss)
        for index in marks.gradients.get(op, ()):
            if gradient := self._follower.inexact(results[op][index]):
                self._gradients.append(gradient)
        if graph not in self._last_uses:
            self._last_uses[graph] = _last_uses([step[0] for step in self._plan(graph)], graph)
        for done in self._last_uses[graph].get(op, ()):
            del results[done]

    def _site_for(self, op: Any) -> native.OpSite:
        is_needed = op.type not in _NEED_NO_SITE
        return self._site_at(op) if is_needed else native.make_site(op.type, op.type, 0, "", False, False)

    def _site_at(self, op: Any) -> native.OpSite:
        sites = private.notes_on(op.graph).setdefault(self._follower, {})
        if op not in sites:
            place = self._tracing.birthplace(op)
            place.lines = place.lines or self._caller
            sites[op] = place.site(op.name, op.type, op.type)
        return sites[op]  # type: ignore[no-any-return]


def _meets_xla(function: Any) -> bool:
    return private.must_compile(function) or any(map(_meets_xla, function.children))


def _bytes_made_by(op: Any) -> int:
    return sum((out.shape.num_elements() or 0) * out.dtype.size for out in op.outputs if out.dtype in FLOATS)


def _last_uses(ops: list[Any], graph: Any) -> dict[Any, list[Any]]:
    """For each op, those whose results nothing needs after it."""
    last = {source: op for op in ops for source in [op, *(tensor.op for tensor in op.inputs)]}
    kept = {tensor.op for tensor in graph.outputs}
    finished: dict[Any, list[Any]] = {}
    for source, op in last.items():
        if source not in kept:
            finished.setdefault(op, []).append(source)
    return finished
