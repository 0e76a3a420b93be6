"""Attaches to TensorFlow, and so to Keras on it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from whynan import _core
from whynan._core import Level, Place, Sink, define_op, recorder, values
from whynan._core import tensorflow as native
from whynan._patches import as_program, as_whynan, never_throw
from whynan._stacks import outside_frames
from whynan._tensorflow import frames, private
from whynan._tensorflow.compiled import read_variable, values_of
from whynan._tensorflow.graphs import Graphs, NamedNodes, running_copies, without_probes
from whynan._tensorflow.keras_hooks import KerasHooks
from whynan._tensorflow.metadata import remove_probes
from whynan._tensorflow.rounding import Rounding
from whynan._tensorflow.steps import TensorFlowSteps
from whynan._tensorflow.tracing import Tracing
from whynan._threads import run_on_other_threads

if TYPE_CHECKING:
    from whynan._session import Session

_graphs: Graphs | None = None
_watches_ops = False


@functools.cache
def _load_plugin() -> None:
    """It cannot be unloaded, and does nothing outside a recording."""

    @as_whynan
    def describe(nodes: NamedNodes, sources: list[list[int]]) -> native.Request | None:
        return _graphs.describe(nodes, sources) if _graphs else None

    native.load_api(private.LIBRARY)
    native.register_probe(
        describe,
        never_throw(lambda *call: _graphs.replay(*call) if _graphs else None),
        never_throw(lambda nodes: _graphs.note_missed(nodes) if _graphs else None),
    )
    if not private.has_other_plugins():
        # For the CPU and then for GPUs. TensorFlow loads a path only once, so it is spelt in two ways.
        folder, name = os.path.split(_core.__file__)
        private.load_plugin(os.path.join(folder, name))
        private.load_plugin(os.path.join(folder, ".", name))


def attach(session: Session) -> None:
    global _graphs
    _load_plugin()
    native.forget_stored_values()
    tracing = Tracing()
    steps = TensorFlowSteps()
    _graphs = graphs = Graphs(tracing, session.stop_if_faulty, steps, session.is_whole_process)
    rounding = Rounding(session.level, tracing)
    patches = session.patches
    _watch_eager_ops(session)
    _watch_gradients(session, tracing)
    _watch_escapes(session, rounding)
    _clean_run_metadata(session)
    patches.follow(*private.CREATE_OP, tracing.note_op)
    patches.replace(*private.CALL_FUNCTION, graphs.watch_calls)
    patches.replace(*private.RUN_FUNCTION, running_copies)
    patches.replace(*private.RUN_SESSION, graphs.watch_sessions)
    patches.replace(*private.OPTIMISE_FOR_EXPORT, without_probes)
    patches.precede(*private.CALL_PYTHON, session.enter_thread)  # which may be one of TensorFlow's
    rounding.attach(session)
    if session.level is not Level.sentinel:
        session.on_import("keras", lambda: KerasHooks(steps).attach(session.patches))
        session.settle_hooks.append(never_throw(steps.settle))
    session.settle_hooks.append(native.report_missed_graphs)
    for hook in private.OTHER_SESSION_RUNS:
        patches.precede(*hook, lambda *_: recorder.unwatched("a session's partial runs and callables", True))


def _clean_run_metadata(session: Session) -> None:
    @never_throw
    def clean(metadata: Any) -> None:
        if metadata is not None:
            remove_probes(metadata)

    def cleaned(original: Any) -> Any:
        def run(
            self: Any, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
        ) -> Any:
            results = original(self, fetches, feed_dict, options, run_metadata)
            clean(run_metadata)
            return results

        return run

    session.patches.replace(*private.PUBLIC_SESSION_RUN, cleaned)
    session.patches.follow(*private.EXPORT_METADATA, clean)


def _update_thread() -> None:
    """Each thread has its own list of op callbacks."""
    callbacks = private.op_callbacks()
    if not _watches_ops:
        callbacks[:] = [other for other in callbacks if other is not native.op_callback]
    elif native.op_callback not in callbacks:
        callbacks.append(native.op_callback)


def _watch_all_threads(on: bool) -> None:
    global _watches_ops
    _watches_ops = on
    _update_thread()
    never_throw(run_on_other_threads)(_update_thread)


def _watch_eager_ops(session: Session) -> None:
    def blame_inputs(error: Any, _: Any) -> None:
        if values.holds_origins() and error.code == tf.errors.INVALID_ARGUMENT:
            wrapper = outside_frames()[0]  # the function that TensorFlow generates for the op
            inputs = values_of([*wrapper.f_locals.values()])
            place = Place(define_op(wrapper.f_code.co_name, False), native.stack_here())
            values.failed(place, inputs)

    def introducing(original: Any) -> Any:
        def make_tensor(value: Any, *args: Any, **kwargs: Any) -> Any:
            tensor = original(value, *args, **kwargs)
            if tensor is not value:
                native.introduce(tensor)
            return tensor

        return make_tensor

    native.use_eager_callbacks(
        as_whynan(frames.stack_here), as_whynan(frames.variable_being_written), as_whynan(read_variable)
    )
    patches = session.patches
    patches.replace(*private.EXECUTE, lambda _: functools.partial(as_program(private.execute_with_callbacks)))
    # With any callback, a graph's op gives a tuple where it gave a list.
    patches.replace(
        *private.CALLBACKS_IN_GRAPHS,
        lambda original: lambda: private.op_callbacks() != [native.op_callback] and original(),
    )
    patches.replace(*private.MAKE_TENSOR, introducing)
    patches.precede(*private.RAISE_OP_ERROR, blame_inputs)
    _watch_all_threads(True)
    patches.callback(_watch_all_threads, False)
    session.thread_hooks.append(_update_thread)


@contextlib.contextmanager
def _backward_pass() -> Iterator[bool]:
    """Says whether it is the outermost."""
    try:
        yield native.count_backward_passes(1) == 1
    finally:
        native.count_backward_passes(-1)


def _watch_gradients(session: Session, tracing: Tracing) -> None:
    @never_throw
    def note_losses(targets: Any) -> None:
        for target in tf.nest.flatten(targets):
            if tf.is_symbolic_tensor(target):
                tracing.note_loss(target)
            elif values.holds_origins():
                values.judge(Sink.LOSS, native.stack_here(), "gradient", values_of([target]), (), True)

    def from_tape(original: Any) -> Any:
        def gradient(tape: Any, targets: Any, *args: Any, **kwargs: Any) -> Any:
            with _backward_pass() as is_outermost:
                if is_outermost:
                    note_losses(targets)
                    session.stop_if_faulty()
                return original(tape, targets, *args, **kwargs)

        return gradient

    def from_graph(original: Any) -> Any:
        def gradients(ys: Any, xs: Any, grad_ys: Any = None, *args: Any, **kwargs: Any) -> Any:
            with _backward_pass() as is_outermost:
                if is_outermost and grad_ys is None:
                    note_losses(ys)
                return original(ys, xs, grad_ys, *args, **kwargs)

        return gradients

    def of_graph_op(original: Any) -> Any:
        def gradient(scope: Any, op: Any, *args: Any) -> Any:
            with tracing.derivative(op):
                return original(scope, op, *args)

        return gradient

    gradient_of_op = as_program(private.gradient_of_op)

    @as_whynan
    def of_taped_op(*arguments: Any) -> Any:
        attributes = arguments[1]
        if tf.executing_eagerly():
            return native.call_gradient(gradient_of_op, attributes, arguments)
        with tracing.taped_derivative(attributes):
            return gradient_of_op(*arguments)

    def note_taped(_: str, inputs: Any, attributes: Any, outputs: Any) -> None:
        if outputs and tf.is_symbolic_tensor(outputs[0]):
            tracing.note_taped(attributes, outputs[0])

    patches = session.patches
    patches.replace(*private.TAPE_GRADIENT, from_tape)
    patches.replace(*private.GRAPH_GRADIENTS, from_graph)
    patches.replace(*private.GRAPH_GRADIENT_OF_OP, of_graph_op)
    patches.precede(*private.RECORD_GRADIENT, note_taped)
    private.use_gradient_function(of_taped_op)
    patches.callback(private.use_gradient_function, private.gradient_of_op)


def _watch_escapes(session: Session, rounding: Rounding) -> None:
    @never_throw
    def judge(tensor: Any) -> None:
        if native.count_pauses(0) == 0 and frames.is_asked_by_program():
            if values.holds_origins():
                values.judge(Sink.ESCAPE, native.stack_here(), "numpy", values_of([tensor]))
            rounding.judge_read(tensor)

    @as_whynan
    def judge_buffer(tensor: Any) -> None:
        if values.holds_origins() or rounding.is_inexact(tensor):
            judge(tensor)

    def watched(original: Any) -> Any:
        def to_numpy(tensor: Any) -> Any:
            if values.holds_origins() or rounding.is_inexact(tensor):
                judge(tensor)
                session.stop_if_faulty()
            return original(tensor)

        return to_numpy

    session.patches.replace(*private.TO_NUMPY, watched)
    _core.watch_buffer_reads(private.EagerTensor, judge_buffer, True)
    session.patches.callback(_core.watch_buffer_reads, private.EagerTensor, None)
