"""Roll a reservoir's level forward in an ONNX Loop; the outflow goes with the root of the level."""
import numpy as np
import onnxruntime as ort
from onnx import parser

model = parser.parse_model("""
<ir_version: 9, opset_import: ["" : 17]>
forecast (float[n] start, float[n] inflow, int64 days) => (float[n] last, float[d, n] levels) <float rate = {0.9}> {
    [roll] last, levels = Loop (days, , start) <body = day (int64 i, bool go, float[n] level) => (bool on, float[n] next, float[n] kept) {
        [head] root = Sqrt (level)
        [outflow] out = Mul (root, rate)
        [balance] net = Sub (inflow, out)
        [update] next = Add (level, net)
        kept = Identity (next)
        on = Identity (go)
    }>
}""")
session = ort.InferenceSession(model.SerializeToString())
feeds = {"start": np.float32([9, 6, 4]), "inflow": np.float32([2, 1, 0]), "days": np.array(12)}
last, levels = session.run(None, feeds)
print("final output", last)
