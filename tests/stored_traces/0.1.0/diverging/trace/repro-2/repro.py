"""Shows again a bad value that whynan found. Exits with 0 if the value appears, and with 1 if not."""

# +inf from pow, at step 32
#   diverging.py:12  loss = (model(eye) - eye).square().mean()
# The batch of that step, in batch.safetensors:
#   tensor_0: float32[8, 8], read by mm at diverging.py:12

import json
from pathlib import Path

import torch

INDEX = (0, 0)  # of the first bad element
DTYPES = {"F32": torch.float32}


def load(name):
    data = bytearray(Path(__file__).with_name(name).read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for key, entry in json.loads(data[8:start]).items():
        begin, end = entry["data_offsets"]
        raw = torch.frombuffer(data, dtype=torch.uint8)[start + begin : start + end].clone()
        tensors[key] = raw.view(DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return tensors


def is_bad(values):
    return values.isposinf()


def guilty_op(self):
    return torch.ops.aten.pow.Tensor_Scalar(self, exponent=2)


inputs = load("inputs.safetensors")
result = guilty_op(**inputs)
shown = is_bad(result)
print(f"{int(shown.sum())} of {shown.numel()} elements are +inf")
print("element", list(INDEX), "is", result[INDEX].item())
raise SystemExit(0 if shown[INDEX] else "the value did not appear")
