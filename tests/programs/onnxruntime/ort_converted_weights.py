"""Convert a small network to float16 and save it with external data; one weight does not fit."""
import tempfile

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

rng = np.random.default_rng(0)
weights = {"fc1.weight": rng.normal(size=(24, 32)), "fc2.weight": rng.normal(size=(32, 24))}
weights["fc1.weight"][3, 5] = 9e4
nodes = [
    helper.make_node("MatMul", ["x", "fc1.weight"], ["hidden"], name="fc1"),
    helper.make_node("Relu", ["hidden"], ["active"], name="relu"),
    helper.make_node("MatMul", ["active", "fc2.weight"], ["logits"], name="fc2"),
    helper.make_node("Softmax", ["logits"], ["y"], name="softmax"),
]
graph = helper.make_graph(
    nodes, "network",
    [helper.make_tensor_value_info("x", TensorProto.FLOAT16, ["n", 24])],
    [helper.make_tensor_value_info("y", TensorProto.FLOAT16, ["n", 24])],
    [numpy_helper.from_array(v.astype(np.float16), k) for k, v in weights.items()],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
with tempfile.TemporaryDirectory() as folder:
    onnx.save(model, f"{folder}/half.onnx", save_as_external_data=True, location="half.data")
    session = ort.InferenceSession(f"{folder}/half.onnx")
(y,) = session.run(["y"], {"x": rng.normal(size=(6, 24)).astype(np.float16)})
print("final output", y.mean())
