from __future__ import annotations

import atexit
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from whynan import _core
from whynan._tensors import checked, to_array, to_tensor

atexit.register(_core.V2Writer.close_shared, "")


@dataclass(frozen=True)
class SourceFile:
    path: str
    lines: Sequence[str] = ()
    host: str = ""


@dataclass(frozen=True)
class StackFrame:
    id: str
    file_index: int
    line: int
    function: str


@dataclass(frozen=True)
class Device:
    name: str
    id: int


@dataclass(frozen=True)
class Graph:
    id: str
    name: str = ""
    outer_id: str = ""


@dataclass(frozen=True)
class GraphOp:
    graph_id: str
    op_type: str
    op_name: str
    input_names: Sequence[str] = ()
    output_tensor_ids: Sequence[int] = ()
    stack_frame_ids: Sequence[str] = ()
    graph_name: str = ""


@dataclass(frozen=True)
class Execution:
    """One eager op, or one call of a function. An output that has no summary in this mode is None."""

    op_type: str
    input_tensor_ids: Sequence[int] = ()
    output_tensor_ids: Sequence[int] = ()
    tensor_debug_mode: int = 1
    values: Sequence[Any] = ()
    stack_frame_ids: Sequence[str] = ()
    graph_id: str = ""
    output_device_ids: Sequence[int] = ()


@dataclass(frozen=True)
class GraphTrace:
    graph_id: str
    op_name: str
    output_slot: int
    tensor_debug_mode: int
    value: Any
    device_name: str = _core.DEFAULT_DEVICE


@dataclass(frozen=True)
class FileSet:
    run_id: str
    source_files: list[SourceFile]
    stack_frames: list[StackFrame]
    devices: list[Device]
    graphs: list[Graph]
    graph_ops: list[GraphOp]
    executions: list[Execution]
    traces: list[GraphTrace]
    problems: list[str]


_ADDERS = {
    SourceFile: "add_source_file",
    StackFrame: "add_stack_frame",
    Device: "add_device",
    Graph: "add_graph",
    GraphOp: "add_graph_op",
    Execution: "add_execution",
    GraphTrace: "add_trace",
}


@checked
def read_v2(path: str | os.PathLike[str]) -> list[FileSet]:
    """Reads the file sets in a folder into memory, the oldest first. Each file is read up to any damage."""
    sets = []
    for run_id, *lists, problems in _core.read_v2(path, to_array):
        records: Any = [
            [kind(*fields) for fields in found] for kind, found in zip(_ADDERS, lists, strict=True)
        ]
        sets.append(FileSet(*(run_id, *records, problems)))
    if not sets:
        raise ValueError(f"{path}: holds no tfdbg_events file")
    return sets


class V2Writer:
    """The process's one writer for a folder, which `identity_v2` writes to as well.

    The first user's settings hold. With a positive `circular_buffer_size`, only that many executions, and as
    many traces, are kept between flushes.
    """

    @checked
    def __init__(self, root: str | os.PathLike[str], run_id: str = "", circular_buffer_size: int = 0) -> None:
        self._root = os.path.abspath(root)
        self._writer: _core.V2Writer | None = _core.V2Writer.shared(root, run_id, circular_buffer_size)

    @checked
    def add(
        self, record: SourceFile | StackFrame | Device | Graph | GraphOp | Execution | GraphTrace
    ) -> None:
        """TensorFlow's reader needs each record after those that it refers to."""
        if self._writer is None or type(record) not in _ADDERS:
            raise ValueError(
                "the writer is closed" if self._writer is None else f"{record!r:.80} is not a record"
            )
        fields = dict(vars(record))
        if isinstance(record, Execution):
            fields["values"] = [
                _core.Tensor() if value is None else to_tensor(value) for value in record.values
            ]
        if isinstance(record, GraphTrace):
            fields["value"] = to_tensor(record.value)
        getattr(self._writer, _ADDERS[type(record)])(*fields.values())

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def close(self) -> None:
        """Flushes. Whatever writes to the folder after this starts a new file set."""
        self.flush()
        self._writer = None
        _core.V2Writer.close_shared(self._root)

    def __enter__(self) -> V2Writer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
