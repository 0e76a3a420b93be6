"""Greedy decoding with a list of banned tokens, which a stored -inf mask keeps out of the top k."""
import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

rng = np.random.default_rng(0)
banned = np.where(np.arange(40) % 7 == 0, -np.inf, 0)
weights = {"table": rng.normal(size=(40, 8)), "head": rng.normal(size=(8, 40)), "banned": banned}
nodes = [
    helper.make_node("Gather", ["table", "token"], ["state"], name="embed"),
    helper.make_node("MatMul", ["state", "head"], ["logits"], name="project"),
    helper.make_node("Add", ["logits", "banned"], ["allowed"], name="ban"),
    helper.make_node("LogSoftmax", ["allowed"], ["log_probs"], name="normalise"),
    helper.make_node("TopK", ["allowed", "k"], ["best", "choices"], name="shortlist"),
]
graph = helper.make_graph(
    nodes, "decoder",
    [helper.make_tensor_value_info("token", TensorProto.INT64, [1])],
    [helper.make_tensor_value_info("choices", TensorProto.INT64, [1, 3]),
     helper.make_tensor_value_info("log_probs", TensorProto.FLOAT, [1, 40])],
    [numpy_helper.from_array(v.astype(np.float32), k) for k, v in weights.items()] + [numpy_helper.from_array(np.array([3]), "k")],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
session = ort.InferenceSession(model.SerializeToString())
tokens, score = [1], 0.0
for _ in range(30):
    choices, log_probs = session.run(None, {"token": np.array(tokens[-1:])})
    tokens.append(choices[0, 0])
    score += log_probs[0, tokens[-1]]
print("final output", score)
