"""The same few ops in each runtime, so that one program in cases/ runs on all of them."""

import numpy as np

# Each op in PyTorch, TensorFlow, JAX and ONNX, where its name differs from the first.
NAMES = {
    "isnan": ("isnan", "is_nan", "isnan", "IsNaN"),
    "minimum": ("minimum", "minimum", "minimum", "Min"),
    "argmax": ("argmax", "argmax", "argmax", "ArgMax"),
    "sum": ("sum", "reduce_sum", "sum", "ReduceSum"),
}


class Library:
    def __init__(self, column, *modules):
        self._column, self._modules = column, modules

    def __getattr__(self, op):
        name = NAMES.get(op, [op] * 4)[self._column]
        return next(getattr(module, name) for module in self._modules if hasattr(module, name))


def run_torch(compute, values, compiled):
    import torch

    ops = Library(0, torch)
    ops.like = torch.full_like
    ops.integers = lambda x: x.long()
    function = torch.compile(compute, backend="aot_eager") if compiled else compute
    return function(type("Ops", (), vars_of(ops)), torch.from_numpy(values))


def run_tensorflow(compute, values, compiled):
    import tensorflow as tf

    ops = Library(1, tf.math, tf)
    ops.like = lambda x, number: tf.constant(number, x.dtype)
    ops.integers = lambda x: tf.cast(x, tf.int64)
    function = lambda x: compute(ops, x)  # noqa: E731
    graph = tf.function(function, autograph=False, jit_compile=compiled == "xla")
    return (graph if compiled else function)(tf.constant(values))


def run_jax(compute, values, compiled):
    import jax

    ops = Library(2, jax.numpy)
    ops.like = lambda x, number: number
    ops.integers = lambda x: x.astype(int)
    function = lambda x: compute(ops, x)  # noqa: E731
    return (jax.jit(function) if compiled else function)(jax.numpy.asarray(values))


def vars_of(ops):
    """Dynamo cannot trace `__getattr__` above."""
    names = [*NAMES, "like", "integers", "log", "exp", "sqrt", "cosh", "tanh", "where"]
    return {name: staticmethod(getattr(ops, name)) for name in names}


class Node:
    """A value of an ONNX graph, which grows as the case computes."""

    def __init__(self, graph, name):
        self.graph, self.name = graph, name


for _method, _op in {"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div", "gt": "Greater"}.items():
    setattr(Node, f"__{_method}__", lambda a, b, op=_op: a.graph.add(op, a, b))


class Graph:
    def __init__(self, dtype):
        self.dtype, self.nodes, self.constants = dtype, [], []

    def like(self, _, number):
        from onnx import numpy_helper

        self.constants.append(
            numpy_helper.from_array(np.array(number, self.dtype), f"c{len(self.constants)}")
        )
        return Node(self, self.constants[-1].name)

    def integers(self, x):
        return self.add("Cast", x, to=7)

    def add(self, op, *operands, **options):
        from onnx import helper

        inputs = [(one if isinstance(one, Node) else self.like(None, one)).name for one in operands]
        options |= {"keepdims": 0} if op in ("ArgMax", "ReduceSum") else {}
        self.nodes.append(helper.make_node(op, inputs, [f"v{len(self.nodes)}"], **options))
        return Node(self, self.nodes[-1].output[0])

    def __getattr__(self, op):
        return lambda *operands: self.add(NAMES.get(op, [op.title()] * 4)[3], *operands)


def run_onnxruntime(compute, values, compiled):
    import onnxruntime
    from onnx import helper

    graph = Graph(values.dtype)
    result = compute(graph, Node(graph, "x"))
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(values.dtype), values.shape)
    outputs = [helper.make_empty_tensor_value_info(result.name)]
    body = helper.make_graph(graph.nodes, "case", [given], outputs, graph.constants)
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": values})[0]
