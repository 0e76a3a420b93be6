"""Calls of graph functions and runs of sessions, and the sites of the graphs that they optimise."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from whynan._core import Sink, Value, recorder, values
from whynan._core import tensorflow as native
from whynan._patches import never_throw
from whynan._stacks import Line, outside_frames
from whynan._tensorflow import private
from whynan._tensorflow.compiled import Compiled, values_of
from whynan._tensorflow.copies import Copy, copy_with_probes, keeps_state, without_marks
from whynan._tensorflow.dropped import dropped_before
from whynan._tensorflow.folded import check_folded
from whynan._tensorflow.frames import lines_of
from whynan._tensorflow.nodes import CALLS, Nodes, all_ops, callee, callees, can_be_held
from whynan._tensorflow.risk import can_hide_harm
from whynan._tensorflow.sessions import Fetch, UnprobedRuns, needed_by
from whynan._tensorflow.steps import TensorFlowSteps, plan_of
from whynan._tensorflow.tracing import Birthplace, Tracing
from whynan._values import value_of

NamedNodes = list[tuple[str, str]]  # each with its op type
# What a tf.data function's arguments and results amount to.
_PIPELINE_ENDS = {"_Arg": "IteratorGetNext", "_Retval": "TensorDataset"}
# These compute nothing, but give the result of a function or of a loop.
_MAY_BE_LOSS = ("Identity", "Exit")
_REFUSED = "a function whose probes XLA refused; run it with tf.config.run_functions_eagerly(True)"
_GIVEN_OUTCOMES = (
    "truth values or indices that a non-finite value decided, in a TensorFlow function that was given them; "
    "run it with tf.config.run_functions_eagerly(True)"
)
_UNKNOWN_PIPELINE = (
    "a tf.data function that was fused, or that whynan has not seen traced; "
    "run it with tf.data.experimental.enable_debug_mode()"
)
_MISSED_PIPELINE = (
    "a tf.data function that began while another thread kept Python's GIL for seconds; "
    "run it with tf.data.experimental.enable_debug_mode()"
)
_NOT_INLINED = "ops inside a TensorFlow function that was not inlined"


@dataclass
class _Run:
    """A graph that is about to run. TensorFlow optimises it then, the first time, on the calling thread."""

    graph: Any
    ends: Sequence[Any] = ()
    fed: Sequence[Any] = ()
    is_described: bool = False
    compiled: list[Compiled] = field(default_factory=list)
    copy: Copy | None = None  # which runs in the function's place
    probes: Any = None  # what that has given
    shown: Sequence[Any] = ()  # and the tensors that describe its training
    report_steps: Callable[[Sequence[Any]], None] | None = None
    outer: _Run | None = None

    def has_probed(self, function: Any) -> bool:
        return self.copy is not None and function.name in self.copy.probed

    def __enter__(self) -> None:
        self.outer, _running.run = _running.run, self
        native.begin_run()

    def __exit__(self, *_: object) -> None:
        _running.run = self.outer
        native.end_run()


class _Running(threading.local):
    run: _Run | None = None


_running = _Running()


def without_probes(original: Any) -> Any:
    """For a graph that is optimised in order to be saved."""

    def optimise(*args: Any, **kwargs: Any) -> Any:
        with _Run(None):
            return original(*args, **kwargs)

    return optimise


def running_copies(original: Any) -> Any:
    def call_function(context: Any, name: Any, tensor_inputs: Any, num_outputs: int) -> Any:
        run = _running.run
        if run is None or run.copy is None or name != run.copy.original:
            return original(context, name, tensor_inputs, num_outputs)
        copy = run.copy
        count = num_outputs + copy.shown_count
        try:
            results = original(context, copy.name.encode(), tensor_inputs, count + copy.gives_probes)
        except tf.errors.OpError as error:
            if not copy.is_compiled:
                private.reword(error, without_marks(error.message))
                raise
        else:
            if not results:
                return results
            run.shown, run.probes = results[num_outputs:count], results[-1] if copy.gives_probes else None
            return results[:num_outputs] or None
        # A call that fails under XLA writes no variable, so the function itself can still run.
        results = original(context, name, tensor_inputs, num_outputs)
        recorder.unwatched(_REFUSED, True)
        return results

    return call_function


class Graphs:
    def __init__(
        self, tracing: Tracing, after_call: Callable[[], None], steps: TensorFlowSteps, is_whole_process: bool
    ) -> None:
        self._steps = steps
        self._is_whole_process = is_whole_process
        self._tracing = tracing
        self._after_call = after_call
        # For each function's graph: the compiled calls inside it if it has probes, or else its own check.
        self._watched: weakref.WeakKeyDictionary[Any, list[Compiled] | Compiled] = weakref.WeakKeyDictionary()
        self._compiled: weakref.WeakValueDictionary[str, Compiled] = weakref.WeakValueDictionary()
        self._probed_sessions: weakref.WeakKeyDictionary[Any, list[Compiled]] = weakref.WeakKeyDictionary()
        self._pipelines_with_xla: list[_Run] = []  # nothing else keeps their checks alive
        self._copies: weakref.WeakKeyDictionary[Any, dict[bytes, Copy | None]] = weakref.WeakKeyDictionary()
        self._older = private.names_of_functions()
        self._unprobed_runs = UnprobedRuns(tracing)

    def watch_calls(self, original: Any) -> Any:
        def call_flat(function: Any, *arguments: Any) -> Any:
            if not tf.executing_eagerly():
                return original(function, *arguments)
            run = _Run(function.graph)
            before: dict[int, Any] = {}
            if values.holds_origins():
                _note_outcomes(arguments)
            if type(self._watched.get(run.graph)) is not list:
                self._before_unprobed_call(function, arguments, before)
            self._choose_copy(function, run)
            try:
                with run:
                    results = original(function, *arguments)
            finally:
                if run.is_described:
                    self._watched[run.graph] = run.compiled
            if type(self._watched.get(run.graph)) is not list:
                self._after_unprobed_call(run, arguments, before, results or ())
            if run.report_steps:
                _report_steps(run)
            self._after_call()
            return results

        return call_flat

    @never_throw
    def _choose_copy(self, function: Any, run: _Run) -> None:
        copies = self._copies.get(function.graph) or self._copies.setdefault(function.graph, {})
        plan = plan_of(function.graph)
        if function.name not in copies:
            copies[function.name] = None  # a failure is not tried again
            # After the watch the function itself runs, and would draw the copy's random numbers again.
            is_shown = plan and (self._is_whole_process or not keeps_state(function.graph))
            shown = plan.shown(function.graph) if plan and is_shown else ()
            copies[function.name] = copy_with_probes(function, function.name in self._older, shown)
        run.copy = copies[function.name]
        if plan:
            run.report_steps = self._steps.begin_call(plan)

    @never_throw
    def _before_unprobed_call(self, function: Any, arguments: Sequence[Any], before: dict[int, Any]) -> None:
        graph = function.graph
        if graph not in self._watched and (private.must_compile(function) or not private.runs_plugin()):
            self._watched[graph] = self._compile(graph)
        if isinstance(compiled := self._watched.get(graph), Compiled):
            before.update(compiled.read_variables(arguments))

    @never_throw
    def _after_unprobed_call(
        self, run: _Run, arguments: Sequence[Any], before: dict[int, Any], results: Sequence[Any]
    ) -> None:
        graph = run.graph
        compiled = self._watched.get(graph)
        if isinstance(compiled, Compiled):
            return compiled.after_eager_call(arguments, before, results, run.probes)
        # The optimiser passed it by, which shows only now that its variables are written.
        compiled = self._watched[graph] = self._compile(graph)
        can_replay, after = compiled.can_replay, compiled.read_variables(arguments)
        compiled.can_replay = can_replay and not after
        compiled.after_eager_call(arguments, after, results)
        compiled.can_replay = can_replay

    def _compile(self, graph: Any) -> Compiled:
        return Compiled(graph, self._tracing, lines_of(outside_frames()))

    def watch_sessions(self, original: Any) -> Any:
        def run_session(
            session: Any, options: Any, feeds: Any, fetches: Any, targets: Any, *rest: Any
        ) -> Any:
            if native.count_pauses(0):  # whynan is reading variables
                return original(session, options, feeds, fetches, targets, *rest)
            self._before_session(feeds)
            run = _Run(session.graph if private.is_local(session) else None, [*fetches, *targets], [*feeds])
            with run:
                results = original(session, options, feeds, fetches, targets, *rest)
            self._after_session(session, run, Fetch(feeds, fetches, targets, results))
            self._after_call()
            return results

        return run_session

    @never_throw
    def _before_session(self, feeds: dict[Any, Any]) -> None:
        for fed in _array_values(feeds.values()):
            if not fed.is_finite():
                values.introduce(native.stack_here(), fed)

    @never_throw
    def _after_session(self, session: Any, run: _Run, fetch: Fetch) -> None:
        if run.is_described:
            self._probed_sessions.setdefault(session, []).extend(run.compiled)
        is_probed = session in self._probed_sessions
        if is_probed and not values.holds_origins():
            return
        fetched = _array_values(fetch.results)
        for value in fetched:
            value.home = 0
        if not is_probed:
            self._unprobed_runs.check(session, fetch, fetched)
        if values.holds_origins():
            values.judge(Sink.ESCAPE, native.stack_here(), "run", fetched)

    def replay(self, function: str, stack: int, inputs: list[Value], outputs: list[Value]) -> None:
        if compiled := self._compiled.get(function):
            compiled.after_call_in_graph(stack, inputs, outputs)

    def describe(self, nodes: NamedNodes, sources: list[list[int]]) -> native.Request | None:
        run = _running.run
        if run is not None and run.graph is None:
            return None
        # After a graph come the functions that it calls. Only tf.data's are sure never to meet XLA.
        if (
            run is None
            or run.is_described
            or isinstance(self._watched.get(run.graph), Compiled)
            or (run.graph in self._watched and _likeness(run.graph, nodes) < 0.5)
        ):
            return self._describe_pipeline(nodes, sources, run is not None)
        # A loaded model's are not traced here.
        for op in () if run.ends else all_ops(run.graph):
            self._tracing.pipelines += [weakref.ref(f.graph) for f in callees(op) if "Dataset" in op.type]
        request = self._request(run, nodes, sources)
        run.is_described = True
        return request

    def _describe_pipeline(
        self, nodes: NamedNodes, sources: list[list[int]], is_in_run: bool
    ) -> native.Request | None:
        """tf.data optimises its functions when it likes, so they are known by their nodes."""
        if not any(name.startswith("args_") and op == "_Arg" for name, op in nodes):
            return None
        best = self._pipeline_like(nodes, 0.9 if is_in_run else 0.5)
        if best is None:
            if not is_in_run and _computing(nodes) and not self._is_called_by_graph(nodes):
                recorder.unwatched(_UNKNOWN_PIPELINE, True)
            return None
        run = _Run(best)
        request = self._request(run, [(name, _PIPELINE_ENDS.get(op, op)) for name, op in nodes], sources)
        if run.compiled:
            self._pipelines_with_xla.append(run)
        return request

    def note_missed(self, nodes: NamedNodes) -> None:
        """For a graph that could not wait to be described. It may be one that the TFLite converter ran."""
        if not self._tracing.pipelines or not _computing(nodes):
            return
        if self._pipeline_like(nodes, 0.5) is not None or not self._is_called_by_graph(nodes):
            recorder.unwatched(_MISSED_PIPELINE, True)

    def _pipeline_like(self, nodes: NamedNodes, least: float) -> Any:
        graphs = [graph for reference in reversed(self._tracing.pipelines) if (graph := reference())]
        best = max(graphs, key=lambda graph: _likeness(graph, nodes), default=None)
        return best if best is not None and _likeness(best, nodes) > least else None

    def _is_called_by_graph(self, nodes: NamedNodes) -> bool:
        """The arguments of any function may be named as tf.data's are."""
        graphs = {op.graph for root in [*self._copies, *self._tracing.graphs()] for op in all_ops(root)}
        return any(_likeness(graph, nodes) > 0.5 for graph in graphs if not private.is_pipeline(graph))

    def _request(self, run: _Run, nodes: NamedNodes, sources: list[list[int]]) -> native.Request:
        names = Nodes(run.graph)
        caller = lines_of(outside_frames())
        ends, fed = ({private.node_name(end) for end in group} for group in (run.ends, run.fed))
        dropped = {at: ops for at in range(len(nodes)) if (ops := dropped_before(at, nodes, sources, names))}
        sites, running = [], set()
        for index, (name, op_type) in enumerate(nodes):
            op = names.op_named(name) if native.is_followed(op_type) or op_type in _MAY_BE_LOSS else None
            if op_type != "Const" and native.is_followed(op_type):
                running.add(op)
            # The argmax of a falling function runs as an argmin.
            sites.append(self._site(run, name, op.type if op and index in dropped else op_type, op, caller))
        sites += [self._site(run, op.name, op.type, op, caller) for ops in dropped.values() for op in ops]
        without_probes(check_folded)(_ops_to_run(run.graph, ends, fed), running)
        types = {index: [op.type for op in ops] for index, ops in dropped.items()}
        return native.Request(sites, "/job:localhost/" if ends else private.host(), ends, fed, types)

    def _site(self, run: _Run, name: str, op_type: str, op: Any, caller: list[Line]) -> native.OpSite:
        place = self._tracing.birthplace(op) if op else Birthplace([])
        if not native.is_followed(op_type) and not place.is_loss:
            return native.make_site(op_type, op_type, 0, "", False, False)
        place.lines = place.lines or caller
        site = place.site(name, op.type if op else op_type, op_type)
        function = callee(op, "f") if op_type in CALLS and op and op.type in CALLS else None
        # The optimiser may change the signature of any other function.
        if function and (private.must_compile(function) or run.has_probed(function)):
            self._enrol(run, function, caller, site)
        elif _runs_functions(op_type, op):
            _note_not_inlined(op)
        elif op and private.is_defun(op):
            _note_not_inlined(None)
        return site

    def _enrol(self, run: _Run, function: Any, caller: list[Line], site: native.OpSite) -> None:
        compiled = Compiled(function.graph, self._tracing, caller)
        compiled.gives_probes = run.has_probed(function)
        compiled.can_replay &= all(map(can_be_held, [*function.graph.inputs, *function.graph.outputs]))
        run.compiled.append(compiled)
        site.function, site.variable_types = str(id(compiled)), compiled.variable_types
        site.needs_finite_values = compiled.needs_finite_values
        self._compiled[site.function] = compiled


@never_throw
def _report_steps(run: _Run) -> None:
    if run.report_steps:
        run.report_steps(run.shown)


@never_throw
def _note_outcomes(arguments: Sequence[Any]) -> None:
    """Ops on integers and truth values have no probes, unless a graph makes those from floats itself."""
    if native.count_backward_passes(0):
        return
    for value in values_of([given for given in arguments if given.dtype.is_integer or given.dtype.is_bool]):
        values.identify(value)
        if value.has_origins:
            recorder.unwatched(_GIVEN_OUTCOMES, True)


def _runs_functions(op_type: str, op: Any) -> bool:
    if op_type in CALLS or op_type.removeprefix("Stateless") in ("If", "Case", "While"):
        return True
    # Those of a pipeline get probes of their own.
    return bool(op and op.type == op_type and "Dataset" not in op_type and callees(op))


def _note_not_inlined(op: Any) -> None:
    """Its results are checked, which is enough unless harm can stay inside. `op` is None if it is unknown."""
    ops = [inner for function in (callees(op) if op else ()) for inner in all_ops(function.graph)]
    if not ops or can_hide_harm(ops) or any(native.is_write(inner.type) for inner in ops):
        recorder.unwatched(f"{_NOT_INLINED}; run it with tf.config.run_functions_eagerly(True)", True)
    else:
        recorder.unwatched(_NOT_INLINED, False)


def _ops_to_run(graph: Any, ends: set[str], fed: set[str]) -> list[Any]:
    """All of a function's, or those that a session's fetches need, in the order in which they were made."""
    ops: list[Any] = graph.get_operations()
    if not ends:
        return ops
    given = [tensor for op in ops if op.name in fed for tensor in op.outputs]
    needed = set(needed_by([op for op in ops if op.name in ends], given))
    return [op for op in ops if op in needed]


def _computing(nodes: NamedNodes) -> NamedNodes:
    return [(name, op) for name, op in nodes if native.is_followed(op) and op != "Const"]


def _likeness(graph: Any, nodes: NamedNodes) -> float:
    """The share of the nodes that are the graph's."""
    names = Nodes(graph)
    ops = [(names.op_named(name), op) for name, op in _computing(nodes)]
    return sum(op is not None and (1 if op.type == op_type else 0.75) for op, op_type in ops) / max(
        len(ops), 1
    )


def _array_values(arrays: Any) -> list[Value]:
    return [value_of(np.asarray(array)) for array in arrays]
