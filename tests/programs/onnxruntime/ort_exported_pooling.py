"""Attention pooling over padded baskets, exported from PyTorch; one basket is empty."""
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
from torch import nn


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.score, self.head = nn.Embedding(50, 8), nn.Linear(8, 1), nn.Linear(8, 3)

    def forward(self, ids):
        vectors = self.items(ids)
        weights = self.score(vectors).masked_fill((ids == 0)[..., None], float("-inf")).softmax(1)
        return self.head((weights * vectors).sum(1))


torch.manual_seed(0)
warnings.simplefilter("ignore")
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "pool.onnx")
    torch.onnx.export(Pool().eval(), torch.ones(3, 4, dtype=torch.long), path, input_names=["ids"], dynamo=False)
    session = ort.InferenceSession(path)
(full,) = session.run(None, {"ids": np.array([[4, 9, 0, 0], [7, 0, 0, 0], [1, 2, 3, 4]])})
(scores,) = session.run(None, {"ids": np.array([[4, 9, 0, 0], [0, 0, 0, 0], [1, 2, 3, 4]])})
print("final output", full.mean(), scores.mean())
