from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whynan import _core
from whynan._tensors import checked, to_array


@dataclass(frozen=True)
class CoreMetadata:
    """What one Session.run was asked for."""

    global_step: int = -1
    session_run_index: int = 0
    executor_step_index: int = 0
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    target_nodes: Sequence[str] = ()


@dataclass(frozen=True)
class DumpedTensor:
    device: str
    node_name: str
    output_slot: int
    debug_op: str
    timestamp: int
    value: Any


@dataclass(frozen=True)
class V1Dump:
    """Every list is in the order of time. A graph is its device and its serialized GraphDef."""

    runs: list[CoreMetadata]
    graphs: list[tuple[str, bytes]]
    tensors: list[DumpedTensor]
    problems: list[str]


@checked
def read_v1(root: str | os.PathLike[str]) -> V1Dump:
    """Reads a whole dump into memory. Files that cannot be read are named in `problems`."""
    runs, graphs, tensors, problems = _core.read_v1(root, to_array)
    return V1Dump([CoreMetadata(*run) for run in runs], graphs, [DumpedTensor(*t) for t in tensors], problems)


@checked
def dump_graph(
    root: str | os.PathLike[str], graph_def: bytes, device_name: str = _core.DEFAULT_DEVICE
) -> Path:
    return _core.dump_graph(root, device_name, graph_def)


@checked
def dump_core_metadata(root: str | os.PathLike[str], metadata: CoreMetadata) -> Path:
    return _core.dump_core_metadata(root, *vars(metadata).values())
