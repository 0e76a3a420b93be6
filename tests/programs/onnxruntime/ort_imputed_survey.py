"""A tabular pipeline: NaN marks missing answers, which are imputed, and a guarded log makes a feature."""
import numpy as np
import onnxruntime as ort
from onnx import parser

model = parser.parse_model("""
<ir_version: 9, opset_import: ["" : 17, "ai.onnx.ml" : 3]>
survey (float[n, 3] answers) => (int64[n] label, float[n, 2] probabilities)
<float[3] medians = {2, 1, 4}, float zero = {0}, float one = {1}, float[3, 2] w = {0.5, -0.5, 1, -1, -90, 90}> {
    missing = IsNaN (answers)
    filled = Where (missing, medians, answers)
    logs = Log (filled)
    positive = Greater (filled, zero)
    features = Where (positive, logs, zero)
    logits = MatMul (features, w)
    growth = Exp (logits)
    total = Add (growth, one)
    probabilities = Reciprocal (total)
    label = ArgMax <axis = 1, keepdims = 0> (probabilities)
}""")
session = ort.InferenceSession(model.SerializeToString())
rng = np.random.default_rng(0)
answers = rng.integers(0, 6, (40, 3)).astype(np.float32)
answers[rng.uniform(size=answers.shape) < 0.2] = np.nan
label, probabilities = session.run(None, {"answers": answers})
print("final output", label.mean(), probabilities.mean())
