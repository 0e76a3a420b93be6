"""Shows again a bad value that whynan found. Exits with 0 if the value appears, and with 1 if not."""

# NaN from log, at step 2
#   two_ranks.py:16  features = torch.full((2, 4), 1.5 - rank * step).log()
# The batch of that step, in batch.safetensors:
#   tensor_0: float32[2, 4], read by addmm at two_ranks.py:17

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
    return values.isnan()


def guilty_op(self):
    return torch.ops.aten.log.default(self)


inputs = load("inputs.safetensors")
result = guilty_op(**inputs)
shown = is_bad(result)
print(f"{int(shown.sum())} of {shown.numel()} elements are NaN")
print("element", list(INDEX), "is", result[INDEX].item())
raise SystemExit(0 if shown[INDEX] else "the value did not appear")
