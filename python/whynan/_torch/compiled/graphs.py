"""A copy of a graph that Dynamo has traced, which is safe to run again."""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from whynan._core import Risk, Runtime, neutral_name
from whynan._planner import Facts, Planner
from whynan._torch.capture import dtype_of, stacks
from whynan._torch.compiled.probes import Probe, can_probe, count_trip
from whynan._torch.schema import BUILT_IN, UNKNOWN_CODE

_KEPT_FACTS = ("stack_trace", "nn_module_stack")
# These divide by a norm of each of their first so many operands.
_NORMS = {"normalize": 1, "rms_norm": 1, "layer_norm": 1, "group_norm": 1, "cosine_similarity": 2}
# Dynamo's graph has Python's functions, and not the ops that they come down to.
_OPS_OF_FUNCTIONS = {
    **dict.fromkeys(("truediv", "itruediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("floordiv", "ifloordiv"), "floor_divide"),
    **dict.fromkeys((*_NORMS, "softsign", "rtruediv"), "reciprocal"),
    **{"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne"},
    **{"clip": "clamp", "ipow": "pow"},
}
_PURE_LIBRARIES = ("aten", "prims", "higher_order")


class CannotRepeatError(Exception):
    """Ends a replay at an op that must run only once."""


class Graph:
    def __init__(self, module: fx.GraphModule, takes_probes: bool) -> None:
        nodes = nodes_of(module)
        self.ops = sum(node.op.startswith("call_") for node in nodes)
        self.risk, wanted = _plan(nodes)
        self._probes = [probe for probe in wanted if takes_probes and can_probe(probe.value, module.graph)]
        has_untraced = any(_is_untraced(node.target) for node in nodes)
        if has_untraced or len(self._probes) < len(wanted):
            self.risk = Risk.COMMON  # so a call that gets no spot check is unchecked
        elif self.risk == Risk.COMMON:
            self.risk = Risk.RARE  # what is left can hide only inside one function
        # What has no probe may be in the backward pass of an autograd.Function.
        has_function = has_untraced or any(
            name_of(node.target) == "autograd_function_apply" for node in nodes
        )
        self.backward_risk = Risk.COMMON if has_function and self.risk == Risk.COMMON else Risk.NONE
        self.has_float16 = any(tensor.dtype == torch.float16 for node in nodes for tensor in _examples(node))
        self.has_collectives = any(_is_collective(node.target) for node in nodes)
        self.has_unknown_code = any(_may_have_effects(node.target) for node in nodes)
        # Such as an optimizer's state. They count as inputs, and come first, as they do for AOTAutograd.
        held = dict(
            [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
        )
        self.held = list(held.values())
        reads = {node.target: node for node in module.graph.nodes if node.op == "get_attr"}
        inputs = [*map(reads.get, held), *(node for node in module.graph.nodes if node.op == "placeholder")]
        # As far as tracing has shown: a kernel may write a tensor without saying so.
        self.written = {i for i, node in enumerate(inputs) if node and any(map(version_of, _examples(node)))}
        self.draws = False  # random numbers, as its first call shows
        self.module = _copy(module, list(held), self._probes)

    def take_probes(self) -> list[Probe]:
        """Only once, since their nodes hold all of Dynamo's graph."""
        probes, self._probes = self._probes, []
        return probes


def nodes_of(module: fx.GraphModule) -> list[fx.Node]:
    """With those of its subgraphs."""
    return [
        node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes
    ]


def _may_have_effects(target: object) -> bool:
    """A custom op or a Triton kernel may do more than write its results."""
    name = getattr(target, "_qualified_op_name", None) or getattr(target, "_name", "")
    return isinstance(name, str) and (
        name.startswith("triton") or name.partition("::")[0] not in (name, *BUILT_IN)
    )


def _is_untraced(target: object) -> bool:
    """Dynamo does not look into a function that `allow_in_graph` has marked."""
    return isinstance(target, FunctionType) and not _is_torch_or_python(target)


def version_of(value: object) -> int:
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def _examples(node: fx.Node) -> Iterator[torch.Tensor]:
    return (leaf for leaf in tree_leaves(node.meta.get("example_value")) if isinstance(leaf, torch.Tensor))


def _gives_integers(node: fx.Node) -> list[torch.Tensor]:
    return [
        t for t in _examples(node) if not (t.dtype == torch.bool or t.is_floating_point() or t.is_complex())
    ]


def _describe(node: fx.Node) -> Facts:
    """Of several results, the indices."""
    tensors = _gives_integers(node) or list(_examples(node))
    return Facts(dtype_of(tensors[0].dtype), not tensors[0].dim()) if tensors else Facts(0, True)


def name_of(target: Any) -> str:
    packet = getattr(target, "overloadpacket", target)
    return str(getattr(packet, "__name__", packet)).strip("_")


def _is_launch(target: Any) -> bool:
    """Of a Triton kernel that the program wrote."""
    return isinstance(target, torch._ops.HigherOrderOperator) and name_of(target).startswith("triton_kernel")


def is_call_of_unknown_code(target: Any) -> bool:
    return _is_launch(target) or not (_library_of(target) in ("", *BUILT_IN) or _is_collective(target))


def _op_of(node: fx.Node, operands: list[Any]) -> str:
    name = name_of(node.target)
    if is_call_of_unknown_code(node.target):
        return UNKNOWN_CODE
    if _gives_integers(node) and not (name.startswith("new_") or name.endswith("_like")):
        return "cast"  # whatever it is called, it makes integers of any floats that it takes
    if name in ("layer_norm", "group_norm") and any(t.dtype == torch.float16 for t in _examples(node)):
        return name  # its squares are added up in float32
    if name in ("max", "min") and len(operands) == 2 and isinstance(operands[1], fx.Node):
        return name + "imum"
    return _OPS_OF_FUNCTIONS.get(name) or neutral_name(Runtime.TORCH, name)


def _plan(nodes: list[fx.Node]) -> tuple[Risk, list[Probe]]:
    """The values to probe, each with an op that it could do harm in."""
    planner = Planner(_describe)
    ops: dict[fx.Node, int] = {}
    for node in nodes:
        arguments = tree_leaves([node.args, node.kwargs])
        operands = [argument for argument in arguments if isinstance(argument, fx.Node | int | float)]
        if node.op == "output":
            planner.add_results(operands)
        elif node.op.startswith("call_") and (
            node.target == "item"
            or is_call_of_unknown_code(node.target)
            or any(True for _ in _examples(node))
        ):
            ops[node] = planner.add_op(_op_of(node, operands), operands, [node])
    return planner.risk(), [
        probe for node, op in ops.items() for probe in _probes_for(node, planner.probes_of(op))
    ]


def _probes_for(node: fx.Node, values: list[fx.Node]) -> list[Probe]:
    if values and not is_call_of_unknown_code(node.target) and (count := _NORMS.get(name_of(node.target))):
        return [Probe(value, node, True) for value in node.all_input_nodes[:count]]
    return [Probe(value, node, False) for value in values]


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
    raise CannotRepeatError("at a collective, or an op that may have an effect")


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


def _copy(module: fx.GraphModule, held: list[str], probes: list[Probe]) -> fx.GraphModule:
    graph = fx.Graph()
    inputs = {name: graph.placeholder(f"held_{index}") for index, name in enumerate(held)}
    reads = (node for node in module.graph.nodes if node.op == "get_attr" and node.target in inputs)
    copies = {node: inputs[node.target] for node in reads}
    graph.output(graph.graph_copy(module.graph, copies))
    for node in graph.nodes:
        node.meta = {key: node.meta[key] for key in _KEPT_FACTS if key in node.meta}  # not the fake tensors
        node.type = None
        if node.op == "call_function":
            node.target = _stand_in_for(node.target)
        elif node.op == "call_module" and list(module.get_submodule(node.target).buffers()):
            node.op, node.target = "call_function", _stop  # it would write the program's own
    for probe in (probe for probe in probes if probe.value.graph is module.graph):
        with graph.inserting_before(copies[probe.reader]):
            graph.call_function(count_trip, (copies[probe.value], probe.is_squared))
    copy = fx.GraphModule(module, graph)
    for name, body in list(copy.named_children()):
        if isinstance(body, fx.GraphModule):
            setattr(copy, name, _copy(body, [], probes))
    stacks.add_graph(copy)
    return copy
