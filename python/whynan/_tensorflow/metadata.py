"""Takes the probes out of a RunMetadata, whose graphs a program may show, save or run elsewhere."""

from __future__ import annotations

from typing import Any

_MARK = "/_whynan/"
# A fetched node takes this suffix, and gives its name to one that waits for the probes.
_MOVED = _MARK + "own"


def remove_probes(metadata: Any) -> None:
    graphs = [*metadata.partition_graphs]
    for function in metadata.function_graphs:
        graphs += [*function.partition_graphs, function.post_optimization_graph]
    for graph in graphs:
        _remove_nodes(graph.node, "name")
        for node in graph.node:
            inputs = (name.replace(_MOVED, "") for name in node.input)
            node.input[:] = [name for name in inputs if _MARK not in name]
    for device in metadata.step_stats.dev_stats:
        _remove_nodes(device.node_stats, "node_name")


def _remove_nodes(nodes: Any, field: str) -> None:
    names = [getattr(node, field) for node in nodes]
    stand_ins = {name.removesuffix(_MOVED) for name in names if name.endswith(_MOVED)}
    for index, name in reversed([*enumerate(names)]):
        if name.endswith(_MOVED):
            setattr(nodes[index], field, name.removesuffix(_MOVED))
        elif _MARK in name or name in stand_ins:
            del nodes[index]
