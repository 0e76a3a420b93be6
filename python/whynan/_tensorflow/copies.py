"""Makes a copy of a function in which the code that takes no probe ops also returns its probes."""

from __future__ import annotations

import copy
import itertools
import re
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from whynan._patches import never_throw
from whynan._tensorflow import private
from whynan._tensorflow.nodes import CALLS, all_ops, callees, is_v1_control_flow
from whynan._tensorflow.risk import can_hide_harm, overwritten_in, planner_of, variance_in

_MARK = "_whynan_"
_FLOAT = tf.float32.as_datatype_enum
_LONG = tf.int64.as_datatype_enum
_numbers = itertools.count()


def without_marks(message: str) -> str:
    return re.sub(rf"{_MARK}\d+", "", message)


class Copy:
    """Only the runtime knows it, and only while this lasts."""

    def __init__(self, function: Any) -> None:
        self.original: bytes = function.name
        self.name = ""
        self.is_compiled = private.must_compile(function)
        self.shown: Sequence[tuple[Any, int]] = ()  # tensors that it also returns, each with a stride
        self.shown_count = 0
        self.probed: set[bytes] = set()  # the functions whose copies give one more result
        self.gives_probes = False  # whether it is such a copy itself
        self.overwritten: set[Any] = set()  # of the function that is being given probes

    def add(self, definition: Any) -> str:
        definition.signature.name += f"{_MARK}{next(_numbers)}"
        name: str = definition.signature.name
        private.add_function(definition)
        weakref.finalize(self, never_throw(private.remove_function), name).atexit = False
        return name


def copy_with_probes(function: Any, may_have_run: bool, shown: Sequence[tuple[Any, int]]) -> Copy | None:
    """None if the function needs no copy, or can have none."""
    made = Copy(function)
    if may_have_run and not made.is_compiled and keeps_state(function.graph):
        return None
    made.shown, made.shown_count = shown, len(shown)
    if made.is_compiled or not private.runs_plugin():
        made.name = _probed(function, made)
        made.gives_probes = bool(made.name)
    else:
        made.name = _redirected(function, made)
        if may_have_run and not made.name and not shown:  # TensorFlow optimises each function only once
            made.name = made.add(copy.deepcopy(function.cached_definition))
    if shown and not made.name:
        made.name = made.add(_Body(function, made).definition)
    made.shown = ()  # or the copy would keep the graph alive
    return made if made.name else None


def keeps_state(graph: Any) -> bool:
    return any(map(_keeps_state, all_ops(graph)))


def _keeps_state(op: Any) -> bool:
    """In its kernel, so that a copy would start afresh, as with seeded random numbers."""
    if not op.op_def.is_stateful:
        return False
    attributes = op.node_def.attr
    is_seeded = any(attributes[name].i for name in ("seed", "seed2") if name in attributes)
    return is_seeded or ("shared_name" in attributes and not attributes["shared_name"].s)


def _probed(function: Any, made: Copy) -> str:
    """The name of a copy that returns its probes, if it needs one."""
    ops = list(all_ops(function.graph))
    # In v1's control flow, a tensor may never get a value.
    if not can_hide_harm(ops) or any(map(is_v1_control_flow, ops)):
        return ""
    made.probed.add(function.name)
    made.overwritten = overwritten_in(ops)
    name = _Body(function, made).returning_probes()
    made.overwritten = set()  # or the copy would keep the graph alive
    return name


def _redirected(function: Any, made: Copy) -> str:
    """The name of its copy, if it needs one. A graph keeps its results, since a probe op reads them."""
    if not _has_whole_calls(function):
        return ""
    body = _Body(function, made)
    is_changed = False
    for op, node in body.nodes.items():
        if op.type not in CALLS and _flow_of(op) is None:
            continue
        for called, named in zip(callees(op), _named_in(op, node), strict=True):
            is_whole = op.type in CALLS and private.is_never_inlined(called)
            if name := _probed(called, made) if is_whole else _redirected(called, made):
                named.name, is_changed = name, True
                if is_whole:
                    _add_result(node, "Tout")
    return made.add(body.definition) if is_changed else ""


def _has_whole_calls(function: Any) -> bool:
    return any(private.is_never_inlined(child) or _has_whole_calls(child) for child in function.children)


def _flow_of(op: Any) -> str | None:
    kind: str = op.type.removeprefix("Stateless")
    return kind if kind in ("If", "Case", "While") else None


def _named_in(op: Any, node: Any) -> list[Any]:
    """The node's references to functions, in the order of `callees`."""
    return [
        named
        for attribute in op.op_def.attr
        if attribute.type in ("func", "list(func)")
        for named in (
            [node.attr[attribute.name].func]
            if attribute.type == "func"
            else node.attr[attribute.name].list.func
        )
    ]


def _add_result(node: Any, types: str) -> str:
    node.attr[types].list.type.append(_FLOAT)
    if "output_shapes" in node.attr and node.attr["output_shapes"].list.shape:
        node.attr["output_shapes"].list.shape.add().dim.add(size=1)
    node.attr.pop("_output_shapes", None)
    node.ClearField("experimental_type")
    return f"{node.name}:output:{len(node.attr[types].list.type) - 1}"


def _needed(graph: Any) -> set[Any]:
    """XLA drops the other ops, and may not even know them."""
    waiting = [tensor.op for tensor in graph.outputs]
    waiting += [op for op in graph.get_operations() if op.op_def.is_stateful]
    needed = set()
    while waiting:
        if (op := waiting.pop()) not in needed:
            needed.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return needed


class _Body:
    """A function's definition, as it is edited. A probe is the sum of the non-finite elements."""

    def __init__(self, function: Any, made: Copy) -> None:
        self.definition = copy.deepcopy(function.cached_definition)
        self._graph = function.graph
        self._made = made
        given = {tensor.op for tensor in self._graph.inputs}
        # A node may have another name than its op, but they come in the same order.
        ops = (op for op in self._graph.get_operations() if op not in given)
        self.nodes = dict(zip(ops, self.definition.node_def, strict=False))
        if any(op.type != node.op for op, node in self.nodes.items()):
            raise ValueError("a function's definition differs from its graph")
        for tensor, stride in made.shown if function.name == made.original else ():
            self._show(tensor, stride)

    def _show(self, tensor: Any, stride: int) -> None:
        name, dtype = self._name_of(tensor), tensor.dtype.as_datatype_enum
        if stride > 1:
            flat, *bounds = (self._constant(np.array([n], np.int64)) for n in (-1, 0, 2**62, stride))
            name = self._add("Reshape", [name, flat], T=dtype, Tshape=_LONG) + ":output:0"
            name = self._add("StridedSlice", [name, *bounds], T=dtype, Index=_LONG) + ":output:0"
        results = self.definition.signature.output_arg
        self.definition.ret[results.add(name=f"whynan_shown_{len(results)}", type=dtype).name] = name

    def _name_of(self, tensor: Any) -> str:
        op, index = tensor.op, tensor.value_index
        if op not in self.nodes:
            place = next(at for at, given in enumerate(self._graph.inputs) if given is tensor)
            return str(self.definition.signature.input_arg[place].name)
        for result in op.op_def.output_arg:
            count = op.get_attr(result.number_attr) if result.number_attr else 1
            count = len(op.get_attr(result.type_list_attr)) if result.type_list_attr else count
            if index < count:
                break
            index -= count
        return f"{self.nodes[op].name}:{result.name}:{index}"

    def returning_probes(self) -> str:
        return self._returning(self._probes())

    def _returning(self, result: str) -> str:
        self.definition.signature.output_arg.add(name="whynan_probes", type=_FLOAT)
        self.definition.ret["whynan_probes"] = result
        self.definition.attr["_nospecialize"].b = True  # or the optimiser drops a result that no op reads
        return self._made.add(self.definition)

    def _as_branch(self) -> str:
        return self._returning(self._sum(self._probes()))

    def _as_loop_body(self) -> str:
        total = self._sum(self._probes())
        return self._returning(self._add("AddV2", [self._take_total(), total], T=_FLOAT) + ":z:0")

    def _as_loop_test(self) -> str:
        self._take_total()
        return self._made.add(self.definition)

    def _take_total(self) -> str:
        self.definition.signature.input_arg.add(name="whynan_total", type=_FLOAT)
        if "_input_shapes" in self.definition.attr:
            self.definition.attr["_input_shapes"].list.shape.add().dim.add(size=1)
        return "whynan_total"

    def _probes(self) -> str:
        """A vector of them, with those of the functions that this calls."""
        names = {
            tensor.ref(): name
            for op, node in self.nodes.items()
            for tensor, name in zip(op.inputs, node.input, strict=False)
        }
        planner, needed = planner_of(list(self.nodes), self._made.overwritten), _needed(self._graph)
        wanted: dict[str, int] = {}
        parts = []
        for number, (op, node) in enumerate(self.nodes.items()):
            if op not in needed:
                continue
            if (variance := variance_in(op)) is not None:
                names[variance.ref()] = f"{node.name}:batch_variance:0"
            for tensor in planner.probes_of(number):
                if tensor.dtype.is_floating:
                    wanted[names[tensor.ref()]] = tensor.dtype.as_datatype_enum
            if op.type in CALLS or _flow_of(op):
                parts += self._enter(op, node)
        parts += itertools.starmap(self._probe, wanted.items())
        if len(parts) < 2:
            return parts[0] if parts else self._constant(np.zeros(1, np.float32))
        axis = self._constant(np.int32(0))
        return self._add("ConcatV2", [*parts, axis], T=_FLOAT, N=len(parts)) + ":output:0"

    def _enter(self, op: Any, node: Any) -> list[str]:
        functions = callees(op)
        if not any(can_hide_harm([*all_ops(each.graph)], self._made.overwritten) for each in functions):
            return []
        bodies = [_Body(function, self._made) for function in functions]
        if _flow_of(op) != "While":
            for body, named in zip(bodies, _named_in(op, node), strict=True):
                named.name = body.returning_probes() if op.type in CALLS else body._as_branch()
            return [_add_result(node, "Tout")]
        last_test = self._repeat_last_test(functions[0], node)
        node.attr["cond"].func.name = bodies[0]._as_loop_test()
        node.attr["body"].func.name = bodies[1]._as_loop_body()
        node.input.insert(len(op.inputs), self._constant(np.zeros(1, np.float32)))
        return [*last_test, _add_result(node, "T")]

    def _repeat_last_test(self, test: Any, loop: Any) -> list[str]:
        """A condition has no result for a probe, but a NaN that ended the loop shows once more after it."""
        ops = list(all_ops(test.graph))
        has_effects = any(op.op_def.is_stateful and op.type != "ReadVariableOp" for op in ops)
        if has_effects or not can_hide_harm(ops, self._made.overwritten):
            return []
        types = loop.attr["T"].list.type
        name = self._add("StatefulPartitionedCall", [f"{loop.name}:output:{at}" for at in range(len(types))])
        call = self.definition.node_def[-1]
        call.attr["f"].func.name = _Body(test, self._made).returning_probes()
        call.attr["Tin"].list.type.extend(types)
        call.attr["Tout"].list.type.extend([test.graph.outputs[0].dtype.as_datatype_enum, _FLOAT])
        return [f"{name}:output:1"]

    def _probe(self, tensor: str, dtype: int) -> str:
        flat = self._add("Reshape", [tensor, self._constant(np.array([-1], np.int32))], T=dtype) + ":output:0"
        is_finite = self._add("IsFinite", [flat], T=dtype) + ":y:0"
        zeros = self._add("ZerosLike", [flat], T=dtype) + ":y:0"
        rest = self._add("SelectV2", [is_finite, zeros, flat], T=dtype) + ":output:0"
        return self._sum(self._add("Cast", [rest], SrcT=dtype, DstT=_FLOAT) + ":y:0")

    def _sum(self, vector: str) -> str:
        name = self._add("Sum", [vector, self._constant(np.int32(0))], T=_FLOAT)
        self.definition.node_def[-1].attr["keep_dims"].b = True
        return f"{name}:output:0"

    def _constant(self, value: Any) -> str:
        tensor = tf.make_tensor_proto(value)
        name = self._add("Const", [], dtype=tensor.dtype)
        self.definition.node_def[-1].attr["value"].tensor.CopyFrom(tensor)
        return f"{name}:output:0"

    def _add(self, op_type: str, inputs: Sequence[str], N: int = 0, **types: int) -> str:
        name = f"whynan_{len(self.definition.node_def)}"
        node = self.definition.node_def.add(name=name, op=op_type, input=inputs)
        for attribute, code in types.items():
            node.attr[attribute].type = code
        if N:
            node.attr["N"].i = N
        return name
