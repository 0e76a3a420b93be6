"""Classify audio frames by their log band energies; the model gives only the label."""
import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

rng = np.random.default_rng(0)
weights = {"bands": rng.uniform(size=(32, 8)), "head": rng.normal(size=(8, 5))}
nodes = [
    helper.make_node("Mul", ["frames", "frames"], ["power"], name="square"),
    helper.make_node("MatMul", ["power", "bands"], ["energy"], name="filter"),
    helper.make_node("Log", ["energy"], ["level"], name="compress"),
    helper.make_node("MatMul", ["level", "head"], ["logits"], name="classify"),
    helper.make_node("ArgMax", ["logits"], ["label"], name="decide", axis=1, keepdims=0),
]
graph = helper.make_graph(
    nodes, "spotter",
    [helper.make_tensor_value_info("frames", TensorProto.FLOAT, ["n", 32])],
    [helper.make_tensor_value_info("label", TensorProto.INT64, ["n"])],
    [numpy_helper.from_array(v.astype(np.float32), k) for k, v in weights.items()],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
for clip in range(20):
    frames = rng.normal(size=(10, 32)).astype(np.float32)
    frames[10 - max(clip - 15, 0):] = 0  # short clips are padded with silence
    (label,) = session.run(None, {"frames": frames})
print("final output", label)
