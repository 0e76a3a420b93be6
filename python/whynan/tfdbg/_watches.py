"""Watches in a TensorFlow session's RunOptions."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from whynan import _core
from whynan._tensors import checked
from whynan.tfdbg._ops import listed, parse_op_spec

Texts = str | Sequence[str]


@checked
def add_debug_tensor_watch(
    run_options: Any,
    node_name: str,
    output_slot: int = 0,
    debug_ops: Texts = "DebugIdentity",
    debug_urls: Texts | None = None,
    tolerate_debug_op_creation_failures: bool = False,
    global_step: int = -1,
) -> None:
    """Has the session watch one tensor. The node "*" with the slot -1 stands for all that have no watch."""
    specs = [parse_op_spec(spec, node_name).text for spec in listed(debug_ops)]
    run_options.debug_options.debug_tensor_watch_opts.add(
        node_name=node_name,
        output_slot=output_slot,
        debug_ops=specs,
        debug_urls=listed(debug_urls or ()),
        tolerate_debug_op_creation_failures=tolerate_debug_op_creation_failures,
    )
    run_options.debug_options.global_step = global_step


@checked
def watch_graph(
    run_options: Any,
    graph: Any,
    debug_ops: Texts = "DebugIdentity",
    debug_urls: Texts | None = None,
    node_name_regex_allowlist: Texts | None = None,
    op_type_regex_allowlist: Texts | None = None,
    tensor_dtype_regex_allowlist: Texts | None = None,
    tolerate_debug_op_creation_failures: bool = False,
    global_step: int = -1,
    reset_disk_byte_usage: bool = False,
    *,
    node_name_regex_denylist: Texts | None = None,
    op_type_regex_denylist: Texts | None = None,
    tensor_dtype_regex_denylist: Texts | None = None,
) -> None:
    """Has the session watch the tensors of a `tf.Graph` that `whynan instrument` would select."""
    if not debug_ops or not debug_urls:
        raise ValueError("debug_ops and debug_urls must not be empty")
    allowed = node_name_regex_allowlist, op_type_regex_allowlist, tensor_dtype_regex_allowlist
    denied = node_name_regex_denylist, op_type_regex_denylist, tensor_dtype_regex_denylist
    selection = _core.Filter(
        [listed(some or ()) for some in allowed], [listed(some or ()) for some in denied]
    )
    tensors = [
        (op.name, slot)
        for op in graph.get_operations()
        for slot, output in enumerate(op.outputs)
        if selection.passes(op.name, op.type, output.dtype.name)
    ]
    if not tensors:
        warnings.warn("watch_graph selects no tensor", stacklevel=3)
    if not any((*allowed, *denied)):
        tensors.append(("*", -1))  # the nodes that the runtime adds, such as those for feeds
    for node, slot in tensors:
        add_debug_tensor_watch(
            run_options, node, slot, debug_ops, debug_urls, tolerate_debug_op_creation_failures, global_step
        )
    run_options.debug_options.reset_disk_byte_usage = reset_disk_byte_usage
