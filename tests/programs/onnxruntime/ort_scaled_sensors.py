"""Standardise sensor readings in NumPy and score them through I/O binding; one sensor is stuck."""
import numpy as np
import onnxruntime as ort
from onnx import parser

model = parser.parse_model("""
<ir_version: 9, opset_import: ["" : 17]>
scorer (float[n, 3] x) => (float[n, 1] risk) <float[3, 1] w = {0.3, -0.2, 0.6}> {
    logit = MatMul (x, w)
    risk = Sigmoid (logit)
}""")
session = ort.InferenceSession(model.SerializeToString())
readings = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
readings[:, 1] = 4
scaled = (readings - readings.mean(0)) / readings.std(0)
binding = session.io_binding()
binding.bind_cpu_input("x", scaled)
binding.bind_output("risk")
session.run_with_iobinding(binding)
print("final output", binding.copy_outputs_to_cpu()[0].mean())
