"""A 784-256-256-10 MLP on batches of 64. With the argument `checker`, NumPy tests every value."""

import itertools
import tempfile

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime_loop import serve

WIDTHS = (784, 256, 256, 10)


def mlp(rng: np.random.Generator) -> onnx.ModelProto:
    nodes, weights, value = [], [], "x"
    for layer, shape in enumerate(itertools.pairwise(WIDTHS)):
        weights += [
            numpy_helper.from_array(rng.standard_normal(shape, np.float32) / shape[0] ** 0.5, f"w{layer}"),
            numpy_helper.from_array(np.zeros(shape[1], np.float32), f"b{layer}"),
        ]
        activation = "Softmax" if layer == len(WIDTHS) - 2 else "Relu"
        nodes += [
            helper.make_node("Gemm", [value, f"w{layer}", f"b{layer}"], [f"z{layer}"]),
            helper.make_node(activation, [f"z{layer}"], [value := f"a{layer}"]),
        ]
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", WIDTHS[0]])]
    outputs = [helper.make_tensor_value_info(value, onnx.TensorProto.FLOAT, ["n", WIDTHS[-1]])]
    graph = helper.make_graph(nodes, "mlp", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(mlp(rng), file.name)
        serve(file.name, {"x": rng.standard_normal((64, WIDTHS[0]), np.float32)})
