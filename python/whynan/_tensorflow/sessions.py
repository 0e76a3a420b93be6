"""Runs of a session with no probes, such as an InteractiveSession, are checked as calls under XLA are."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from whynan._core import Place, Value, define_op, recorder, values
from whynan._core import tensorflow as native
from whynan._replay import Replay
from whynan._stacks import outside_frames
from whynan._tensorflow import private
from whynan._tensorflow.compiled import Compiled, paused
from whynan._tensorflow.frames import lines_of
from whynan._tensorflow.tracing import Tracing
from whynan._values import value_of

_RUN = define_op("run", False)
_READS = ("ReadVariableOp", "VariableV2")
_UNSEEN_STATE = (
    "the variables of a TensorFlow session that is interactive or remote, or whose optimiser is off; "
    "use a local tf.compat.v1.Session with the default options"
)


class Fetch(NamedTuple):
    """One run, in the terms of TensorFlow's C interface."""

    feeds: dict[Any, Any]
    fetches: Sequence[Any]
    targets: Sequence[Any]
    results: Sequence[Any]


class _Subgraph:
    """What the fetches need, as a function's graph. It takes the feeds, and then the variables."""

    def __init__(self, fed: list[Any], fetched: list[Any], targets: list[Any]) -> None:
        needed = needed_by([tensor.op for tensor in fetched], fed)
        self.reads = [op.outputs[0] for op in needed if op.type in _READS]
        self.inputs, self.outputs = fed + self.reads, fetched
        self._ops = [op for op in needed if op.type not in _READS]
        self.writes = any(native.is_write(op.type) for op in [*needed, *needed_by(targets, fed)])

    def get_operations(self) -> list[Any]:
        return self._ops


def needed_by(ends: list[Any], fed: list[Any]) -> list[Any]:
    given = {tensor.op for tensor in fed}
    needed: dict[Any, None] = {}
    while ends:
        op = ends.pop()
        if op not in needed and op not in given:
            needed[op] = None
            ends += [] if op.type in _READS else [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return list(needed)


class UnprobedRuns:
    def __init__(self, tracing: Tracing) -> None:
        self._tracing = tracing
        self._known: weakref.WeakKeyDictionary[Any, dict[object, tuple[_Subgraph, Compiled]]] = (
            weakref.WeakKeyDictionary()
        )

    def check(self, session: Any, fetch: Fetch, outputs: list[Value]) -> None:
        subgraph, compiled = self._subgraph_for(session, fetch)
        # The optimiser also passes by a graph of a few nodes, such as an initialiser.
        gives_floats = any(tensor.dtype.is_floating for tensor in subgraph.outputs)
        if subgraph.writes and (gives_floats or not private.is_optimised(session)):
            recorder.unwatched(_UNSEEN_STATE, True)
        call = Place(_RUN, native.stack_here())
        feeds = [value_of(np.asarray(array)) for array in fetch.feeds.values()]
        passes = values.passes(call, outputs, len(subgraph.get_operations()))
        if passes and (subgraph.writes or not compiled.is_spot_check_due(feeds)):
            return
        with paused():
            arrays = session.run(subgraph.reads) if compiled.can_replay and subgraph.reads else []
        variables = [value_of(np.asarray(array)) for array in arrays]
        # What the run has spoilt must not pass for what it was given.
        if not compiled.can_replay or (subgraph.writes and not all(value.is_finite() for value in variables)):
            obstacle = Replay(obstacle="the session has state that a replay lacks")
            compiled.program.examine(call, feeds, outputs, lambda _: obstacle, passes)
            compiled.note_not_replayed()
        else:
            compiled.examine_values(call, feeds + variables, outputs, passes)

    def _subgraph_for(self, session: Any, fetch: Fetch) -> tuple[_Subgraph, Compiled]:
        graph = session.graph
        fed, fetched = (
            [private.tensor_of(graph, end) for end in ends] for ends in (fetch.feeds, fetch.fetches)
        )
        targets = [graph.get_operation_by_name(private.node_name(target)) for target in fetch.targets]
        known = self._known.setdefault(session, {})
        key = tuple(tuple(end.name for end in ends) for ends in (fed, fetched, targets))
        if key not in known:
            subgraph = _Subgraph(fed, fetched, targets)
            compiled = Compiled(subgraph, self._tracing, lines_of(outside_frames()))
            # A replay takes arrays of numbers, each the only output of its op, and has no variables to write.
            compiled.can_replay &= all(
                len(tensor.op.outputs) == 1 and tensor.dtype not in (tf.string, tf.variant)
                for tensor in subgraph.inputs
            ) and not any(native.is_write(op.type) for op in subgraph.get_operations())
            known[key] = subgraph, compiled
        return known[key]
