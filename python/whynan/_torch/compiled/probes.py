"""Adds an output to a graph of Dynamo's, which shows whether each value that could hide harm was finite."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from whynan._torch.kernels.own_ops import Unseen

# Any other backend is the program's own, or may refuse the ops of a probe.
_BACKENDS = ("inductor", "aot_eager", "aot_eager_decomp_partition", "cudagraphs")


def takes_probes(backend: Any) -> bool:
    while backend is not None and not hasattr(backend, "compiler_name"):
        backend = getattr(backend, "_torchdynamo_orig_backend", None)
    return getattr(backend, "compiler_name", None) in _BACKENDS


def _caller_of(body: fx.Graph, graph: fx.Graph) -> fx.Node | None:
    """The checkpoint in `graph` that runs it."""
    checkpoint = torch.ops.higher_order.tag_activation_checkpoint
    nodes: list[fx.Node] = graph.find_nodes(op="call_function", target=checkpoint)
    for node in nodes:
        if getattr(graph.owning_module, cast(Any, node.args[0]).target).graph is body:
            return node
    return None


def can_measure(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.is_floating_point() and tensor.element_size() > 1


def can_probe(value: fx.Node, graph: fx.Graph) -> bool:
    """In no subgraph but a checkpoint's. Nor a wrapper such as DTensor, whose sum might be a collective."""
    tensor = value.meta.get("example_value")
    return (
        type(tensor) is FakeTensor
        and can_measure(tensor)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and (value.graph is graph or _caller_of(value.graph, graph) is not None)
    )


class Probe(NamedTuple):
    value: fx.Node
    reader: fx.Node  # the op that it could do harm in
    is_squared: bool  # the reader takes its norm, which may overflow though the value has not

    def insert(self) -> fx.Node:
        graph, dtype = self.value.graph, self.value.meta["example_value"].dtype
        with graph.inserting_before(self.reader):
            value = fx.Proxy(self.value, fx.proxy.GraphAppendingTracer(graph))
            number: fx.Node = measure(value, dtype, self.is_squared).node
        return number


def measure(value: Any, dtype: torch.dtype, is_squared: bool) -> Any:
    """The sum of the non-finite elements: 0 if there are none."""
    value = value.detach()
    if is_squared:
        value = (value if dtype == torch.float64 else value.float()).square().sum()
    return value.masked_fill(value.isfinite(), 0).sum().float()


class _Replay(threading.local):
    trips = 0


replayed = _Replay()  # each replay has a thread of its own


def trips_in(sums: torch.Tensor) -> int:
    """Those that no mask explains. For use while `Unseen`."""
    return int((~(sums <= 0)).sum())


def count_trip(value: torch.Tensor, is_squared: bool) -> None:
    """Stands for a probe in a replay."""
    with Unseen():
        replayed.trips += trips_in(measure(value, value.dtype, is_squared))


def _hand_out(number: fx.Node, graph: fx.Graph) -> fx.Node:
    """Makes it the last result of its checkpoint."""
    (output,) = number.graph.find_nodes(op="output")
    output.args = ((*output.args[0], number),)
    caller: Any = _caller_of(number.graph, graph)
    getattr(graph.owning_module, caller.args[0].target).recompile()
    with graph.inserting_after(caller):
        return graph.call_function(operator.getitem, (caller, len(output.args[0]) - 1))


@contextlib.contextmanager
def added(module: fx.GraphModule, probes: Sequence[Probe]) -> Iterator[int]:
    """Gives the number of new outputs, one for each device.

    Each value is probed just before the op that takes it, since a later op may write it.
    """
    if not probes:
        yield 0
        return
    graph = module.graph
    (output,) = graph.find_nodes(op="output")
    count = len(output.args[0])
    by_device: dict[torch.device, list[fx.Node]] = {}
    for probe in probes:
        number = probe.insert()
        if number.graph is not graph:
            number = _hand_out(number, graph)
        by_device.setdefault(probe.value.meta["example_value"].device, []).append(number)
    with graph.inserting_before(output):
        stacks = [graph.call_function(torch.stack, (sums,)) for sums in by_device.values()]
    output.args = ((*output.args[0], *stacks),)
    module.recompile()
    try:
        yield len(stacks)
    finally:
        # DDP goes on to run the module on fake tensors.
        output.args = (output.args[0][:count],)
        module.recompile()
