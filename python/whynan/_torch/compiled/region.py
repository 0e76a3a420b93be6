"""Stands around the code that a backend has made of one graph, forward and backward."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch._C._autograd import _get_current_graph_task_keep_graph, _get_sequence_nr
from torch.utils._pytree import tree_leaves

from whynan import _core
from whynan._core import CompiledProgram, recorder
from whynan._patches import as_program, as_whynan, never_throw
from whynan._torch.capture import Capture, operand_of, stacks
from whynan._torch.compiled import replay
from whynan._torch.compiled.derivatives import Derivative, take_probes
from whynan._torch.compiled.graphs import Graph
from whynan._torch.compiled.inputs import Inputs, random_state
from whynan._torch.compiled.probes import trips_in
from whynan._torch.compiled.replay import Replayer, Tangent, parts_of
from whynan._torch.compiled.shadow import RegionShadow
from whynan._torch.kernels.own_ops import Unseen
from whynan._torch.sinks import Sinks

_NAME = "a torch.compile region"
_ADVICE = "run with TORCH_COMPILE_DISABLE=1"
_NOT_REPEATED = (
    f"calls of {_NAME} in which harm could hide, and that no replay could repeat exactly; {_ADVICE}"
)


class _Thread(threading.local):
    is_in_compiled_code = False


_thread = _Thread()


def is_in_compiled_code() -> bool:
    return _thread.is_in_compiled_code


@contextlib.contextmanager
def compiled_code(capture: Capture) -> Iterator[None]:
    """Its ops are not the program's: they work on fake tensors, or on buffers that kernels fill unseen."""
    was_in, _thread.is_in_compiled_code = _thread.is_in_compiled_code, True
    try:
        with capture.paused():
            yield
    finally:
        _thread.is_in_compiled_code = was_in


def _leaves_of(results: Any) -> list[Any]:
    """Dynamo's graphs give a flat sequence, for which `tree_leaves` is slow."""
    is_flat = type(results) in (tuple, list) and all(type(result) is torch.Tensor for result in results)
    return list(results) if is_flat else tree_leaves(results)


class _Call:
    """One call, from its forward pass to its backward pass."""

    def __init__(self, inputs: Inputs, was_taping: bool, is_shadowed: bool) -> None:
        self.inputs = inputs
        self.is_shadowed = is_shadowed
        self.was_taping = was_taping
        self.stack = stacks.caller()
        self.first_node = _get_sequence_nr()
        self.outputs: dict[int, tuple[int, bool]] = {}  # for each of the node's, see Tangent


class Region:
    def __init__(
        self, capture: Capture, sinks: Sinks, graph: Graph, compiled: Callable[..., Any], probe_outputs: int
    ) -> None:
        self._capture = capture
        self._sinks = sinks
        self._graph = graph
        self._compiled = as_program(compiled)
        self._probe_outputs = probe_outputs  # they come after the program's own
        self._forward = CompiledProgram(_NAME, _ADVICE, graph.ops, graph.risk, graph.has_float16)
        self._expect_in_backward(graph.backward_risk)
        self._shadow = RegionShadow(capture, graph)
        self._has_run = False
        self._functions: set[type] = set()

    def _expect_in_backward(self, risk: _core.Risk) -> None:
        self._backward_risk = risk
        self._backward = CompiledProgram(_NAME, _ADVICE, self._graph.ops, risk, self._graph.has_float16)

    @as_whynan
    def run(self, *args: Any) -> Any:
        if is_in_compiled_code() or not recorder.is_recording():
            return self._split(self._compiled(*args))[0]
        calls: list[_Call] = []
        given = [*self._graph.held, *args]
        never_throw(self._begin)(given, calls)
        try:
            with compiled_code(self._capture):
                results, probes = self._split(self._compiled(*args))
        except RuntimeError:
            for call in calls:
                never_throw(self._fail)(call)
            raise
        for call in calls:
            never_throw(self._end)(call, given, _leaves_of(results), probes)
        return results

    def _split(self, results: Any) -> tuple[Any, Sequence[torch.Tensor]]:
        count = self._probe_outputs
        return (results[:-count], results[-count:]) if count else (results, ())

    def _begin(self, args: Sequence[Any], calls: list[_Call]) -> None:
        with torch._C.DisableTorchFunction():
            # Only the first call shows for certain what is written, and whether random numbers are drawn.
            is_first = not self._has_run
            was_taping = self._sinks.before_region(args)
            inputs = Inputs(self._capture, args, self._graph.draws or is_first)
            is_shadowed = self._shadow.is_following()
            inputs.copy(self._graph.written, range(len(args)) if is_first else (), is_shadowed)
            if is_shadowed:
                self._shadow.before_call(args)
            calls.append(_Call(inputs, was_taping, is_shadowed))

    def _end(
        self, call: _Call, args: Sequence[Any], outputs: list[Any], probes: Sequence[torch.Tensor]
    ) -> None:
        graph, inputs = self._graph, call.inputs
        with torch._C.DisableTorchFunction():
            if not self._has_run:
                self._learn(inputs)
            written = sorted(graph.written)
            inputs.note_written(graph.written)
            results = [*outputs, *(args[index] for index in written)]
            is_differentiable = self._follow_backward(call, outputs)
            again = partial(replay.replay_forward, graph, inputs, written)
            # Another view of what was written no longer shows what the call was given.
            overwritten = self._storages(results[len(outputs) :])
            for storage in overwritten if recorder.holds_unwritten() else ():
                recorder.forget_unwritten(storage)
            given = [
                value
                for value in inputs.values
                if not overwritten or not self._storages([value]) & overwritten
            ]
            self._check(self._forward, call, given, results, again, is_differentiable, probes)
            if is_differentiable:
                inputs.keep_for_backward()
            if call.was_taping:
                self._sinks.after_region()

    def _fail(self, call: _Call) -> None:
        """An op may have refused a NaN, as multinomial does. If so, it will refuse it again."""
        call.inputs.note_written(self._graph.written)
        again = partial(replay.replay_forward, self._graph, call.inputs, [])
        self._forward.failed(Replayer(self._capture, self._graph, call.inputs, call.stack, again, 0, []))

    def _learn(self, inputs: Inputs) -> None:
        self._has_run = True
        self._graph.written |= inputs.changed()
        with self._capture.paused():
            state = inputs.random_state
            self._graph.draws = state is not None and not all(
                map(torch.equal, state, random_state(inputs.gpu))
            )

    def _follow_backward(self, call: _Call, outputs: list[Any]) -> bool:
        """AOTAutograd makes one autograd function of the whole region. False if there is no derivative."""
        for index, output in enumerate(outputs):
            if not isinstance(output, torch.Tensor) or not output.requires_grad:
                continue
            for of_base, tensor in enumerate((output, output._base)):
                node: Any = None if tensor is None else tensor.grad_fn
                function = getattr(node, "_forward_cls", None)
                if (
                    tensor is not None
                    and hasattr(function, "_aot_id")
                    and node._sequence_nr() >= call.first_node
                ):
                    call.outputs.setdefault(tensor.output_nr, (index, bool(of_base)))
                    node._whynan_call = call
                    self._wrap_backward(function)
                    break
        return bool(call.outputs)

    def _wrap_backward(self, function: Any) -> None:
        if function in self._functions:
            return
        self._functions.add(function)
        original, kernels = as_program(function.backward), as_program(function._backward_impl)
        with compiled_code(self._capture):
            derivative = Derivative(function) if self._graph.has_unknown_code else None

        # Only this part is paused: unpacking a saved tensor may run the program's code, as in a checkpoint.
        @as_whynan
        def run_kernels(*args: Any) -> Any:
            is_probed = derivative is not None and derivative.ops and recorder.is_recording()
            probing = derivative.probing() if derivative and is_probed else contextlib.nullcontext()
            with compiled_code(self._capture), probing:
                return kernels(*args)

        @as_whynan
        def backward(node: Any, *args: Any) -> Any:
            call = getattr(node, "_whynan_call", None)
            if call is None or not recorder.is_recording():
                return original(node, *args)
            if not _get_current_graph_task_keep_graph():
                del node._whynan_call
            tangents = list(args[0] if isinstance(args[0], list) else args)  # the original empties its list
            never_throw(self._sinks.before_region)(tangents)
            gradients = original(node, *args)
            never_throw(self._end_backward)(call, tangents, gradients, derivative)
            return gradients

        function.backward, function._backward_impl = staticmethod(backward), staticmethod(run_kernels)

    def _end_backward(
        self, call: _Call, given: list[Any], gradients: Sequence[Any], derivative: Derivative | None
    ) -> None:
        inputs, probes = call.inputs, take_probes() if derivative and derivative.ops else []
        if derivative and derivative.lacks_probes and self._backward_risk != _core.Risk.COMMON:
            self._expect_in_backward(_core.Risk.COMMON)
        tangents = [
            Tangent(*call.outputs[number], value)
            for number, value in enumerate(given)
            if number in call.outputs and value is not None
        ]
        again = partial(replay.replay_backward, self._graph, inputs, tangents)
        with torch._C.DisableTorchFunction():
            self._check(self._backward, call, given, gradients, again, False, probes)

    def _check(
        self,
        side: CompiledProgram,
        call: _Call,
        given: Sequence[Any],
        results: Sequence[Any],
        again: Callable[[], list[Any]],
        is_differentiable: bool,
        probes: Sequence[torch.Tensor] = (),
    ) -> None:
        sources = [part.tensor for part in parts_of(given)]
        known = {self._capture.storage_address(tensor) for tensor in sources}  # a view of one is no news
        parts = [
            part for part in parts_of(results) if self._capture.storage_address(part.tensor) not in known
        ]
        outputs = self._operands(part.tensor for part in parts)
        recorder.count_ops(self._graph.ops)
        if self._graph.has_collectives:
            recorder.unwatched("collectives inside torch.compile", False)
        replayer = Replayer(self._capture, self._graph, call.inputs, call.stack, again, len(results), parts)
        is_backward = side is self._backward
        side.check_in_place(
            call.stack,
            self._operands(sources),
            outputs,
            self._operands(probes),
            is_backward,
            is_differentiable,
            replayer,
        )
        if replayer.is_asked and not replayer.is_exact and not is_backward:
            self._count_missed_harm(replayer, probes)
        if call.is_shadowed:
            self._shadow.after_call(replayer, results, is_backward)

    def _count_missed_harm(self, replayer: Replayer, probes: Sequence[torch.Tensor]) -> None:
        """A replay on other values, or one that stopped, clears only the probes that it has tripped too."""
        with Unseen():
            is_missed = sum(map(trips_in, probes)) > replayer.trips
        if is_missed or self._graph.risk == _core.Risk.COMMON:
            recorder.unwatched(_NOT_REPEATED, True)

    def _storages(self, values: Sequence[Any]) -> set[int]:
        return {self._capture.storage_address(part.tensor) for part in parts_of(values)}

    def _operands(self, tensors: Iterable[torch.Tensor]) -> list[_core.Operand]:
        return [operand_of(self._capture, tensor) for tensor in tensors]
