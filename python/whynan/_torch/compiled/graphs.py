"""A copy of a graph that Dynamo has traced, which is safe to run again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from whynan._torch.capture import stacks

_KEPT_FACTS = ("stack_trace", "nn_module_stack")
_TESTS = ("isnan", "isinf", "isfinite", "nan_to_num")
_DIVISIONS = ("div", "truediv", "itruediv", "rsqrt", "reciprocal")
_PURE_LIBRARIES = ("aten", "prims", "higher_order")


class CannotRepeatError(Exception):
    """Ends a replay at an op that must run only once."""


class Graph:
    def __init__(self, module: fx.GraphModule) -> None:
        nodes = [
            node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes
        ]
        self.ops = sum(node.op.startswith("call_") for node in nodes)
        self.may_hide_harm = any(map(_may_hide_harm, nodes))
        self.has_float16 = any(tensor.dtype == torch.float16 for node in nodes for tensor in _examples(node))
        self.has_collectives = any(_is_collective(node.target) for node in nodes)
        # Such as an optimizer's state. They count as inputs, and come first, as they do for AOTAutograd.
        held = dict(
            [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
        )
        self.held = list(held.values())
        reads = {node.target: node for node in module.graph.nodes if node.op == "get_attr"}
        inputs = [*map(reads.get, held), *(node for node in module.graph.nodes if node.op == "placeholder")]
        # As far as tracing has shown: a kernel may write a tensor without saying so.
        self.written = {i for i, node in enumerate(inputs) if node and any(map(version_of, _examples(node)))}
        self.module = _copy(module, list(held))


def version_of(value: object) -> int:
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def _examples(node: fx.Node) -> Iterator[torch.Tensor]:
    return (leaf for leaf in tree_leaves(node.meta.get("example_value")) if isinstance(leaf, torch.Tensor))


def _may_hide_harm(node: fx.Node) -> bool:
    """Whether a bad value may do harm here and leave finite results."""
    name = str(getattr(node.target, "__name__", node.target)).strip("_")
    given = [tensor for source in node.all_input_nodes for tensor in _examples(source)]
    if name in _TESTS:
        return True
    if name in _DIVISIONS:  # by an overflow, which gives a wrong zero
        divisors = _examples(node.args[-1]) if node.args and isinstance(node.args[-1], fx.Node) else ()
        return any(tensor.dtype == torch.float16 for tensor in divisors)
    # Integers made of floats, as by argmax.
    if name.startswith("new_") or name.endswith("_like") or not any(t.is_floating_point() for t in given):
        return False
    return any(
        t.dtype != torch.bool and not (t.is_floating_point() or t.is_complex()) for t in _examples(node)
    )


def _library_of(target: Any) -> str:
    """Of an operator; empty for a Python function."""
    packet = getattr(target, "overloadpacket", target)
    return str(getattr(packet, "_qualified_op_name", "")).partition("::")[0]


def _is_collective(target: Any) -> bool:
    return "c10d" in _library_of(target) or str(getattr(target, "__module__", "")).startswith(
        "torch.distributed"
    )


def _may_repeat(target: Any) -> bool:
    if _is_collective(target):
        return False
    # Another library's op has promised to be pure, but it may hide a collective.
    library = _library_of(target)
    is_foreign = library not in _PURE_LIBRARIES if library else not _is_torch_or_python(target)
    return not (is_foreign and torch.distributed.is_available() and torch.distributed.is_initialized())


def _is_torch_or_python(function: Any) -> bool:
    package = str(getattr(function, "__module__", None) or "torch").partition(".")[0]
    return package in ("torch", "_operator", "operator", "math", "builtins", "einops")


def _stop(*_: Any, **__: Any) -> None:
    raise CannotRepeatError


def _skip(*_: Any, **__: Any) -> None:
    pass


def _call_body(body: fx.GraphModule, *args: Any, **_: Any) -> Any:
    return body(*args)


def _stand_in_for(target: Any) -> Any:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return {"print": _skip, "tag_activation_checkpoint": _call_body}.get(target.__name__, target)
    if target is torch.ops.aten._print or target is torch.ops.aten._print.default:
        return _skip
    return target if _may_repeat(target) else _stop


def _copy(module: fx.GraphModule, held: list[str]) -> fx.GraphModule:
    graph = fx.Graph()
    inputs = {name: graph.placeholder(f"held_{index}") for index, name in enumerate(held)}
    reads = (node for node in module.graph.nodes if node.op == "get_attr" and node.target in inputs)
    graph.output(graph.graph_copy(module.graph, {node: inputs[node.target] for node in reads}))
    for node in graph.nodes:
        node.meta = {key: node.meta[key] for key in _KEPT_FACTS if key in node.meta}  # not the fake tensors
        node.type = None
        if node.op == "call_function":
            node.target = _stand_in_for(node.target)
        elif node.op == "call_module" and list(module.get_submodule(node.target).buffers()):
            node.op, node.target = "call_function", _stop  # it would write the program's own
    copy = fx.GraphModule(module, graph)
    for name, body in list(copy.named_children()):
        if isinstance(body, fx.GraphModule):
            setattr(copy, name, _copy(body, []))
    stacks.add_graph(copy)
    return copy
