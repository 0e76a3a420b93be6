"""TensorFlow's debug ops and dump formats, without TensorFlow. See docs/tfdbg.md."""

from whynan._tensors import Uninitialized
from whynan.tfdbg._ops import (
    OpSpec,
    copy,
    grpc_run,
    identity,
    identity_v2,
    nan_count,
    numeric_summary,
    numeric_summary_v2,
    parse_op_spec,
)
from whynan.tfdbg._server import Breakpoint, DebugServer
from whynan.tfdbg._v1 import CoreMetadata, DumpedTensor, V1Dump, dump_core_metadata, dump_graph, read_v1
from whynan.tfdbg._v2 import (
    Device,
    Execution,
    FileSet,
    Graph,
    GraphOp,
    GraphTrace,
    SourceFile,
    StackFrame,
    V2Writer,
    read_v2,
)
from whynan.tfdbg._watches import add_debug_tensor_watch, watch_graph

__all__ = [
    "Breakpoint",
    "CoreMetadata",
    "DebugServer",
    "Device",
    "DumpedTensor",
    "Execution",
    "FileSet",
    "Graph",
    "GraphOp",
    "GraphTrace",
    "OpSpec",
    "SourceFile",
    "StackFrame",
    "Uninitialized",
    "V1Dump",
    "V2Writer",
    "add_debug_tensor_watch",
    "copy",
    "dump_core_metadata",
    "dump_graph",
    "grpc_run",
    "identity",
    "identity_v2",
    "nan_count",
    "numeric_summary",
    "numeric_summary_v2",
    "parse_op_spec",
    "read_v1",
    "read_v2",
    "watch_graph",
]
