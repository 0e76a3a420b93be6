from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from whynan import _core
from whynan._health import borrow, is_on_cuda, is_torch, thread_limit
from whynan._tensors import as_array, checked, dtype_name, integer, to_array, to_tensor

_UNNAMED = "tensor:0"


def listed(texts: str | Sequence[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


@checked
def identity(
    x: Any,
    tensor_name: str = _UNNAMED,
    debug_urls: Sequence[str] = (),
    gated_grpc: bool = False,
    *,
    device_name: str = _core.DEFAULT_DEVICE,
) -> Any:
    """DebugIdentity: publishes `x` and returns it."""
    tensor = to_tensor(x)
    result = _core.identity(
        tensor, _core.Watch(tensor_name, device_name, listed(debug_urls), bool(gated_grpc))
    )
    return x if result.shape == tensor.shape else to_array(result)


@checked
def nan_count(
    x: Any,
    tensor_name: str = _UNNAMED,
    debug_urls: Sequence[str] = (),
    gated_grpc: bool = False,
    *,
    device_name: str = _core.DEFAULT_DEVICE,
    threads: int | None = None,
) -> Any:
    """DebugNanCount: int64, of shape [1]."""
    watch = _core.Watch(tensor_name, device_name, listed(debug_urls), bool(gated_grpc))
    return to_array(_core.nan_count(to_tensor(x), watch, thread_limit(threads)))


@checked
def numeric_summary(
    x: Any,
    lower_bound: float = -math.inf,
    upper_bound: float = math.inf,
    mute_if_healthy: bool = False,
    tensor_name: str = _UNNAMED,
    debug_urls: Sequence[str] = (),
    gated_grpc: bool = False,
    *,
    device_name: str = _core.DEFAULT_DEVICE,
    threads: int | None = None,
) -> Any:
    """DebugNumericSummary: float64, of shape [14 + rank]."""
    watch = _core.Watch(tensor_name, device_name, listed(debug_urls), bool(gated_grpc))
    bounds = float(lower_bound), float(upper_bound)
    return to_array(
        _core.numeric_summary(to_tensor(x), *bounds, bool(mute_if_healthy), watch, thread_limit(threads))
    )


@checked
def numeric_summary_v2(
    x: Any, mode: int, tensor_id: int = -1, output_dtype: Any = "float32", *, threads: int | None = None
) -> Any:
    """DebugNumericSummaryV2, in mode 2, 3, 4, 5 or 8."""
    options = integer("mode", mode), integer("tensor_id", tensor_id), dtype_name(output_dtype)
    if is_on_cuda(x):
        array, dtype = borrow(as_array(x))
        return to_array(_core.numeric_summary_v2_on_gpu(array, dtype, *options, thread_limit(threads)))
    return to_array(_core.numeric_summary_v2(to_tensor(x), *options, thread_limit(threads)))


@checked
def identity_v2(
    x: Any,
    tfdbg_context_id: str = "",
    op_name: str = "",
    output_slot: int = -1,
    tensor_debug_mode: int = -1,
    debug_urls: Sequence[str] = (),
    circular_buffer_size: int = 1000,
    tfdbg_run_id: str = "",
    *,
    device_name: str = _core.DEFAULT_DEVICE,
) -> Any:
    """DebugIdentityV2: adds `x` as a graph trace to the V2Writer of each file:// URL, and returns it."""
    place = tfdbg_context_id, op_name, output_slot, tensor_debug_mode
    _core.identity_v2(
        to_tensor(x), *place, listed(debug_urls), circular_buffer_size, tfdbg_run_id, device_name
    )
    return x


@checked
def copy(x: Any, tensor_name: str = _UNNAMED, debug_ops_spec: Sequence[str] = ()) -> Any:
    """Copy: a snapshot of `x` if one of its debug ops is enabled, or else `x`.

    Each of `debug_ops_spec` is "DebugOp;URL;1" for a gated op, or ends in 0.
    """
    if not _core.copy_is_needed(to_tensor(x), tensor_name, listed(debug_ops_spec)):
        return x
    # Each library's own allocator knows its devices and its huge pages.
    return x.detach().clone() if is_torch(x) else np.array(as_array(x), order="C")


@contextlib.contextmanager
def grpc_run(
    url: str,
    global_step: int = -1,
    *,
    graph_def: bytes = b"",
    fetches: Sequence[str] = (),
    device_name: str = _core.DEFAULT_DEVICE,
) -> Iterator[None]:
    """Makes the ops in a `with` block one run for the server at `url`, which first sets their gates."""
    checked(_core.begin_grpc_run)(url, global_step, listed(fetches), graph_def, device_name)
    try:
        yield
    finally:
        _core.end_grpc_run(url)


@dataclass(frozen=True)
class OpSpec:
    name: str
    attributes: dict[str, str | float | int | bool]
    text: str
    """With no spaces, as TensorFlow needs it."""


@checked
def parse_op_spec(text: str, node: str = "") -> OpSpec:
    """Parses "DebugNumericSummary(lower_bound=-1.2; mute_if_healthy=true)". Errors name `node`."""
    spec = _core.parse_op_spec(text, node)
    return OpSpec(spec.name, dict(spec.attributes), spec.text())
