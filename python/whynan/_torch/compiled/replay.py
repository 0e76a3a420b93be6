"""Runs a region's graph again op by op, on copies, in sight of the recorder."""

from __future__ import annotations

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import attention
from torch.utils._pytree import tree_leaves

from whynan._torch.capture import Capture, stacks
from whynan._torch.compiled.graphs import Graph
from whynan._torch.compiled.inputs import Inputs


class Outcome(NamedTuple):
    twins: list[Any]  # none if it stopped
    others: list[Any]  # what was alive then


class Tangent(NamedTuple):
    """The gradient that came to an output, or to the tensor that the output is a view of."""

    output: int
    of_base: bool
    value: torch.Tensor


def replay_forward(graph: Graph, inputs: Inputs, written: Sequence[int]) -> Outcome:
    """The twins are the outputs, and then the written inputs."""
    _, given, outputs = _forward(graph, inputs)
    return Outcome([*outputs, *(given[index] for index in written)], [])


def replay_backward(graph: Graph, inputs: Inputs, tangents: Sequence[Tangent]) -> Outcome:
    """The twins are the gradients of the inputs."""
    leaves, _, outputs = _forward(graph, inputs)
    torch.set_autocast_enabled("cpu", False)
    ends = []
    for tangent in tangents:
        output = outputs[tangent.output]
        ends.append(output._base if tangent.of_base else output)
    wanted = [leaf for leaf, needs in zip(leaves, inputs.needs_gradient, strict=True) if needs]
    values = [tangent.value.detach().reshape(end.shape) for tangent, end in zip(tangents, ends, strict=True)]
    gradients = iter(torch.autograd.grad(ends, wanted, values, allow_unused=True))
    return Outcome([next(gradients) if needs else None for needs in inputs.needs_gradient], [])


def _forward(graph: Graph, inputs: Inputs) -> tuple[list[Any], list[Any], list[Any]]:
    torch.set_grad_enabled(True)
    leaves = inputs.stand_ins()
    # Autograd forbids writing a leaf.
    given = [
        leaf.clone() if needs and index in graph.written else leaf
        for index, (leaf, needs) in enumerate(zip(leaves, inputs.needs_gradient, strict=True))
    ]
    torch.set_grad_enabled(inputs.grad_mode)
    torch.set_autocast_enabled("cpu", inputs.autocast[0])
    torch.set_autocast_dtype("cpu", inputs.autocast[1])
    return leaves, given, tree_leaves(graph.module.forward(*given))


@contextlib.contextmanager
def keeping_state(capture: Capture, generator: torch.Tensor | None) -> Iterator[None]:
    """Puts back what a replay may change for the whole process. It starts from the given random state."""
    with capture.paused():
        state = torch.get_rng_state()
        torch.set_rng_state(state if generator is None else generator)
    try:
        with attention.sdpa_kernel(attention._cur_sdpa_kernel_backends()):
            yield
    finally:
        with capture.paused():
            torch.set_rng_state(state)


def apart(graph: Graph, caller: int, work: Callable[[], Outcome]) -> Outcome:
    """A new thread has none of the program's hooks, modes or running derivative, and can spoil none."""
    outcomes = []

    def run() -> None:
        torch.autocast_increment_nesting()  # so that leaving a block clears no cache
        torch.set_autocast_cache_enabled(False)
        try:
            with stacks.called_from(caller), torch.autograd.set_multithreading_enabled(False):
                outcomes.append(work())
        except Exception as error:
            frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
            code = graph.module.forward.__code__
            outcomes.append(Outcome([], [v for f in frames if f.f_code is code for v in f.f_locals.values()]))

    thread = threading.Thread(target=run, name="whynan-replay")
    thread.start()
    try:
        thread.join()
    except BaseException:
        thread.join()  # after Ctrl-C too, it must not draw from the program's generator
        raise
    return outcomes[0]
