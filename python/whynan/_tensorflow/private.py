"""Every private part of TensorFlow that whynan uses. Importing this fails on a version that lacks one."""

from __future__ import annotations

import functools
import gc
import operator
import os
import site
import sys
import threading
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python import _pywrap_tfe, pywrap_tfe
from tensorflow.python.client import pywrap_tf_session, session
from tensorflow.python.eager import backprop, context, execute, imperative_grad, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import auto_control_deps_utils, constant_op, func_graph, op_def_registry, ops
from tensorflow.python.framework import op_callbacks as callbacks
from tensorflow.python.grappler import tf_optimizer
from tensorflow.python.ops import (
    gen_resource_variable_ops,
    gradients_util,
    handle_data_util,
    resource_variable_ops,
    script_ops,
)
from tensorflow.python.util import tf_stack

if not tf.__version__.startswith("2."):
    raise ImportError("only version 2 has the plug-in interface that whynan knows")

Hook = tuple[Any, str]

CREATE_OP: Hook = ops.Graph, "_create_op_internal"
CALL_FUNCTION: Hook = atomic_function.AtomicFunction, "call_flat"
RUN_FUNCTION: Hook = context.Context, "call_function"
RUN_SESSION: Hook = session.BaseSession, "_call_tf_sessionrun"
OTHER_SESSION_RUNS: list[Hook] = [
    (session.BaseSession, "_call_tf_sessionprun"),
    (session.BaseSession, "_make_callable_from_options"),
]
PUBLIC_SESSION_RUN: Hook = session.BaseSession, "run"
EXPORT_METADATA: Hook = context.Context, "export_run_metadata"
TAPE_GRADIENT: Hook = imperative_grad, "imperative_grad"
RECORD_GRADIENT: Hook = execute, "record_gradient"
GRAPH_GRADIENTS: Hook = gradients_util, "_GradientsHelper"
GRAPH_GRADIENT_OF_OP: Hook = gradients_util, "_MaybeCompile"
MAKE_TENSOR: Hook = constant_op, "convert_to_eager_tensor"
TO_NUMPY: Hook = ops._EagerTensorBase, "_numpy"
COPY_TENSOR: Hook = ops._EagerTensorBase, "_copy_nograd"
RAISE_OP_ERROR: Hook = ops, "raise_from_not_ok_status"
CALLBACKS_IN_GRAPHS: Hook = callbacks, "should_invoke_op_callbacks"
OPTIMISE_FOR_EXPORT: Hook = tf_optimizer, "OptimizeGraph"
CALL_PYTHON: Hook = script_ops.FuncRegistry, "__call__"
EXECUTE: Hook = execute, "execute"
ASSIGN: Hook = gen_resource_variable_ops, "assign_variable_op"
# The method of a Keras optimizer that gets the clipped gradients and the rate.
KERAS_UPDATE = "_backend_update_step"

LIBRARY: str = _pywrap_tfe.__file__
FOLDER = os.path.dirname(tf.__file__) + os.sep
# Where a tensor or a variable gives its value to whoever asks.
VALUE_FILES = ops.__file__, resource_variable_ops.__file__
EagerTensor = ops.EagerTensor
gradient_of_op = backprop._gradient_function
use_gradient_function = pywrap_tfe.TFE_Py_RegisterGradientFunction
execute_with_callbacks = execute.execute_with_callbacks
is_taping = record.could_possibly_record
eager_mode = context.eager_mode
unshared_name = context.anonymous_name
read_only_inputs = auto_control_deps_utils.get_read_only_resource_input_indices_graph
definition_of = op_def_registry.get
number_of = operator.attrgetter("_id")  # of an eager tensor; it is never used again
load_plugin = pywrap_tf_session.TF_LoadPluggableDeviceLibrary
_PIPELINE = "Dataset_"
_name_of_operation = pywrap_tf_session.TF_OperationName
_source_mappers = tf_stack._source_mapper_stacks
_function_references = atomic_function.RUNTIME_FUNCTION_REFS
_current_context = context.context
_quick_execute = execute.quick_execute
_elements_of = EagerTensor._numpy_internal
_handle_data = handle_data_util.get_resource_handle_data


def op_callbacks() -> list[Any]:
    """Those of the calling thread."""
    return _current_context().op_callbacks  # type: ignore[no-any-return]


def host() -> str:
    return str(_current_context().host_address_space())


def run_op(op_type: str, inputs: list[Any], attributes: tuple[Any, ...], outputs: int) -> list[Any]:
    """Eagerly, and unseen by tapes and callbacks."""
    return list(_quick_execute(op_type, outputs, inputs, attributes, _current_context()) or ())


def array_of(tensor: Any) -> np.ndarray[Any, Any]:
    """It shares the tensor's memory, which TensorFlow then leaves as it is."""
    return np.asarray(_elements_of(tensor))


def tensor_of_array(array: Any) -> Any:
    """Also while a function is traced."""
    return EagerTensor(array, _current_context().device_name)


def notes_on(graph: Any) -> dict[Any, Any]:
    """For what refers to a graph's ops, and so would keep the graph alive from a table of ours."""
    if not hasattr(graph, "_whynan_notes"):
        graph._whynan_notes = {}
    return graph._whynan_notes  # type: ignore[no-any-return]


def source_map() -> dict[tuple[str, int], tuple[str, int, str]]:
    """From the lines that AutoGraph has generated to the program's own."""
    return _source_mappers[threading.get_ident()][-1].get_effective_source_map()  # type: ignore[no-any-return]


def function_in(graph: Any, name: str) -> Any:
    while (function := graph._get_function(name)) is None:
        graph = graph.outer_graph
    return function


def add_function(definition: Any) -> None:
    """To the runtime alone, so that no graph and no saved model has it."""
    _current_context().add_function_def(definition)


def remove_function(name: str) -> None:
    _current_context().remove_function(name)


def reword(error: Any, message: str) -> None:
    error._message = message


def must_compile(function: Any) -> bool:
    attributes = function.cached_definition.attr
    return "_XlaMustCompile" in attributes and bool(attributes["_XlaMustCompile"].b)


def is_never_inlined(function: Any) -> bool:
    attributes = function.cached_definition.attr
    return must_compile(function) or ("_noinline" in attributes and bool(attributes["_noinline"].b))


def is_defun(op: Any) -> bool:
    """Whether the op's type is the name of a function, as in v1."""
    return bool(op.graph._is_function(op.type))


def names_of_functions() -> set[bytes]:
    return {name for _, name in [*_function_references]}


def is_pipeline(graph: Any) -> bool:
    """Whether tf.data has traced it."""
    return bool(getattr(graph, "name", "").startswith(_PIPELINE))


def existing_pipelines() -> list[Any]:
    """TensorFlow keeps no list of graphs, so this searches the heap, if its functions show a need."""
    if not any(_PIPELINE.encode() in name for name in names_of_functions()):
        return []
    return [found for found in gc.get_objects() if type(found) is func_graph.FuncGraph and is_pipeline(found)]


def variable_behind(handle: Any) -> Any:
    """The variable that a function has captured as this tensor, or None."""
    graph = handle.graph
    while tf.is_symbolic_tensor(handle):
        captures = getattr(handle.graph, "captures", ())
        handle = next((outer for outer, inner in captures if inner is handle), None)
    variables = (reference() for reference in getattr(graph, "_weak_variables", ()))
    return next((known for known in variables if getattr(known, "_handle", graph) is handle), None)


def variables_of(optimizer: Any) -> Any:
    """Those that a Keras optimizer was built for."""
    return getattr(optimizer, "_trainable_variables", None)


def variable_type(handle: Any) -> int:
    """TensorFlow's number for the type of a graph's variable, or 0 for any other resource."""
    contents = _handle_data(handle).shape_and_type
    return int(contents[0].dtype) if len(contents) == 1 else 0


def node_name(output_or_operation: Any) -> str:
    """Of what a session is given to fetch, to feed or to run."""
    return str(_name_of_operation(getattr(output_or_operation, "oper", output_or_operation)))


def is_local(tf_session: Any) -> bool:
    return not tf_session._target


def is_optimised(tf_session: Any) -> bool:
    """TensorFlow runs no graph optimiser for an InteractiveSession, which places only what it runs."""
    options = tf_session._config.graph_options
    is_off = options.place_pruned_graph or options.rewrite_options.disable_meta_optimizer
    return is_local(tf_session) and not is_off and not has_other_plugins()


def tensor_of(graph: Any, output: Any) -> Any:
    """Of what a session is given to fetch or to feed."""
    return graph.get_operation_by_name(node_name(output)).outputs[output.index]


def names_in_use(graph: Any) -> dict[str, int]:
    """In lower case, each with how often it has been asked for."""
    return graph._names_in_use  # type: ignore[no-any-return]


def runs_plugin() -> bool:
    options = tf.config.optimizer.get_experimental_options()
    return not has_other_plugins() and not options.get("disable_meta_optimizer")


@functools.cache
def has_other_plugins() -> bool:
    """TensorFlow aborts if two of them optimise for one device."""
    folders = [
        os.path.join(packages, "tensorflow-plugins") for packages in {*site.getsitepackages(), *sys.path}
    ]
    return "TF_PLUGGABLE_DEVICE_LIBRARY_PATH" in os.environ or any(
        os.path.isdir(folder) and os.listdir(folder) for folder in folders
    )
