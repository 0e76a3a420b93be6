"""A float16 block whose RMS norm squares activations of several hundred."""
import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

rng = np.random.default_rng(0)
weights = {"up": rng.normal(size=(16, 16)) * 60, "eps": np.array(1e-4), "down": rng.normal(size=(16, 4))}
nodes = [
    helper.make_node("MatMul", ["x", "up"], ["hidden"], name="up"),
    helper.make_node("Mul", ["hidden", "hidden"], ["squares"], name="norm/square"),
    helper.make_node("ReduceMean", ["squares"], ["mean"], name="norm/mean", axes=[-1]),
    helper.make_node("Add", ["mean", "eps"], ["padded"], name="norm/add"),
    helper.make_node("Sqrt", ["padded"], ["rms"], name="norm/sqrt"),
    helper.make_node("Div", ["hidden", "rms"], ["normed"], name="norm/div"),
    helper.make_node("MatMul", ["normed", "down"], ["y"], name="down"),
]
graph = helper.make_graph(
    nodes, "block",
    [helper.make_tensor_value_info("x", TensorProto.FLOAT16, ["n", 16])],
    [helper.make_tensor_value_info("y", TensorProto.FLOAT16, ["n", 4])],
    [numpy_helper.from_array(v.astype(np.float16), k) for k, v in weights.items()],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
(y,) = session.run(None, {"x": rng.normal(size=(8, 16)).astype(np.float16)})
print("final output", np.abs(y).mean())
