"""Finds the ops that the graph optimiser has dropped from before an argmax, for restore.h to put back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from whynan._tensorflow.nodes import CALLS, Nodes, callee

# The optimiser runs argmax(f(x)) as argmax(x) or argmin(x) for these, or for some of them.
_MONOTONIC = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Elu", "Erf", "Erfc", "Exp", "Expm1"),
    *("Floor", "Log", "Log1p", "Neg", "Relu", "Relu6", "Rint", "Rsqrt", "Selu", "Sigmoid", "Sign", "Sinh"),
    *("Softplus", "Softsign", "Sqrt", "Tanh"),
)
# The input that has the values. The optimiser may move a function from after a split to before it.
_PASSED = {"Identity": 0, "Split": 1, "SplitV": 0}


def dropped_before(
    index: int, nodes: Sequence[tuple[str, str]], sources: Sequence[Sequence[int]], names: Nodes
) -> list[Any]:
    """The ops between an argmax or argmin and what its node now reads, in the order in which they run."""
    name, op_type = nodes[index]
    op, calls = names.locate(name) if op_type in ("ArgMax", "ArgMin") else (None, ())
    if op is None or not op.type.startswith("Arg") or not op.inputs[0].dtype.is_floating:
        return []
    source = sources[index][0]
    while nodes[source][1] in _PASSED:
        source = sources[source][_PASSED[nodes[source][1]]]
    name, op_type = nodes[source]
    # By type, since the optimiser keeps only one of two equal ops.
    kept = getattr(names.op_named(name), "type", op_type)
    dropped: list[Any] = []
    for earlier in _ops_before(op.inputs[0], calls):
        if op_type in CALLS or earlier.type in (kept, op_type) or earlier.type not in _MONOTONIC:
            break
        dropped.insert(0, earlier)
    return dropped


def _ops_before(tensor: Any, calls: tuple[Any, ...]) -> Iterator[Any]:
    """Along first inputs, and through the calls that have been inlined."""
    while True:
        op = tensor.op
        given = [argument.op for argument in getattr(op.graph, "inputs", ())]
        if op.type in CALLS:
            tensor, calls = callee(op, "f").graph.outputs[tensor.value_index], (*calls, op)
        elif op in given and calls and calls[-1].type in CALLS:
            tensor, calls = calls[-1].inputs[given.index(op)], calls[:-1]
        elif not op.inputs:
            return
        else:
            if op.type != "Identity":
                yield op
            tensor = op.inputs[0]
