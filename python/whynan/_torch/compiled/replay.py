"""Runs a region's graph again op by op, on copies, in sight of the recorder."""

from __future__ import annotations

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import attention
from torch.utils._pytree import tree_leaves

from whynan._core import Operand, Trial
from whynan._replay import Replay
from whynan._torch.capture import Capture, is_readable, operand_of, plain_parts, stacks
from whynan._torch.compiled.graphs import Graph
from whynan._torch.compiled.inputs import Inputs, generators
from whynan._torch.compiled.probes import replayed


class Part(NamedTuple):
    place: int  # of the value that it is, or is part of
    tensor: torch.Tensor


def parts_of(values: Sequence[Any]) -> list[Part]:
    # A collective may still be filling a tensor that has `trigger_wait`.
    ready = ((place, value) for place, value in enumerate(values) if not hasattr(value, "trigger_wait"))
    return [Part(place, part) for place, value in ready for part in plain_parts(value) if is_readable(part)]


@dataclass
class Replayer:
    capture: Capture
    graph: Graph
    inputs: Inputs
    caller: int  # a stack
    run: Callable[[], list[Any]]
    result_count: int
    outputs: list[Part]  # of the call's results, those that want a twin
    trials: int = 0
    values: Sequence[Any] = ()  # of the last trial, whose operands do not keep them alive
    obstacle: str = ""
    trips: int = 0  # the most probes that were not finite in one trial
    is_asked: bool = False
    is_exact: bool = False

    def __call__(self, trial: Trial) -> Replay:
        inputs = self.inputs
        self.is_asked = True
        if not inputs.can_replay:
            return Replay(obstacle="it takes a wrapper of tensors, or another object")
        self.twins(trial.join)
        self.trials += 1
        if self.obstacle or len(self.values) != self.result_count:
            alive = [operand_of(self.capture, part.tensor) for part in parts_of(self.values)]
            return Replay(alive=alive, obstacle=self.obstacle, is_exact=False)
        twins = [self._twin(self.values[part.place]) for part in self.outputs]
        self.is_exact = not (self.graph.draws or inputs.lost or inputs.changed())
        return Replay(twins, is_exact=self.is_exact, can_redraw=self.graph.draws)

    def twins(self, enter_thread: Callable[[], None]) -> Sequence[Any]:
        """One for each of the call's results, or none if the replay stopped."""
        with self._keeping_state():
            _on_new_thread(lambda: self._run(enter_thread))
        return () if self.obstacle else self.values

    def _twin(self, value: Any) -> Operand:
        return operand_of(self.capture, value) if parts_of([value]) else Operand.scalar(0)

    def _run(self, enter_thread: Callable[[], None]) -> None:
        enter_thread()
        if self.inputs.gpu is not None:
            torch.cuda.set_device(self.inputs.gpu)
        torch.autocast_increment_nesting()  # so that leaving a block clears no cache
        torch.set_autocast_cache_enabled(False)
        try:
            with stacks.called_from(self.caller), torch.autograd.set_multithreading_enabled(False):
                self.values = self.run()
            if self.inputs.gpu is not None:
                torch.cuda.current_stream().synchronize()  # the caller's stream may be another
        except Exception as error:
            frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
            code = self.graph.module.forward.__code__
            self.values = [v for frame in frames if frame.f_code is code for v in frame.f_locals.values()]
            self.obstacle = str(error).partition("\n")[0][:200] or type(error).__name__
        self.trips = max(self.trips, replayed.trips)

    @contextlib.contextmanager
    def _keeping_state(self) -> Iterator[None]:
        """Puts back what a replay may change for the whole process. The first draws as the call did."""
        with contextlib.ExitStack() as stack:
            for index, generator in enumerate(generators(self.inputs.gpu)):
                with self.capture.paused():
                    stand_in = torch.Generator(generator.device).manual_seed(self.trials)
                    if not self.trials and self.inputs.random_state is not None:
                        stand_in.set_state(self.inputs.random_state[index])
                stack.enter_context(self._drawing_as(generator, stand_in))
            stack.enter_context(attention.sdpa_kernel(attention._cur_sdpa_kernel_backends()))
            yield

    @contextlib.contextmanager
    def _drawing_as(self, generator: Any, stand_in: torch.Generator) -> Iterator[None]:
        # Setting a GPU's state would also make cuDNN seed its dropout anew.
        is_gpu = generator.device.type == "cuda"
        put = generator.graphsafe_set_state if is_gpu else generator.set_state
        with self.capture.paused():
            present = generator.graphsafe_get_state() if is_gpu else generator.get_state()
            put(stand_in if is_gpu else stand_in.get_state())
        try:
            yield
        finally:
            with self.capture.paused():
                put(present)


class Tangent(NamedTuple):
    """The gradient that came to an output, or to the tensor that the output is a view of."""

    output: int
    of_base: bool
    value: torch.Tensor


def replay_forward(graph: Graph, inputs: Inputs, written: Sequence[int]) -> list[Any]:
    """The outputs, and then the written inputs."""
    _, given, outputs = _forward(graph, inputs)
    return [*outputs, *(given[index] for index in written)]


def replay_backward(graph: Graph, inputs: Inputs, tangents: Sequence[Tangent]) -> list[Any]:
    """The gradients of the inputs."""
    leaves, _, outputs = _forward(graph, inputs)
    for kind in inputs.autocast:
        torch.set_autocast_enabled(kind, False)
    ends = []
    for tangent in tangents:
        output = outputs[tangent.output]
        ends.append(output._base if tangent.of_base else output)
    wanted = [leaf for leaf, needs in zip(leaves, inputs.needs_gradient, strict=True) if needs]
    values = [tangent.value.detach().reshape(end.shape) for tangent, end in zip(tangents, ends, strict=True)]
    gradients = iter(torch.autograd.grad(ends, wanted, values, allow_unused=True))
    return [next(gradients) if needs else None for needs in inputs.needs_gradient]


def _forward(graph: Graph, inputs: Inputs) -> tuple[list[Any], list[Any], list[Any]]:
    torch.set_grad_enabled(True)
    leaves = inputs.stand_ins()
    # Autograd forbids writing a leaf.
    given = [
        leaf.clone() if needs and index in graph.written else leaf
        for index, (leaf, needs) in enumerate(zip(leaves, inputs.needs_gradient, strict=True))
    ]
    torch.set_grad_enabled(inputs.grad_mode)
    for kind, (is_enabled, dtype) in inputs.autocast.items():
        torch.set_autocast_enabled(kind, is_enabled)
        torch.set_autocast_dtype(kind, dtype)
    return leaves, given, tree_leaves(graph.module.forward(*given))


def _on_new_thread(work: Callable[[], None]) -> None:
    """It has none of the program's hooks, modes or running derivative, and can spoil none."""
    thread = threading.Thread(target=work, name="whynan-replay")
    thread.start()
    try:
        thread.join()
    except BaseException:
        thread.join()  # after Ctrl-C too, it must not draw from the program's generator
        raise
