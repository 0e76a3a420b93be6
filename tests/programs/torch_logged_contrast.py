"""Supervised contrastive training that logs each anchor's mean after the update."""

import math

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4)
optimizer = torch.optim.Adam(model.parameters())
labels, itself = torch.arange(6) // 2, torch.eye(6, dtype=torch.bool)
positives = (labels[:, None] == labels) & ~itself
for _ in range(3):
    z = nn.functional.normalize(model(torch.randn(6, 4)))
    log_p = (z @ z.T).masked_fill(itself, -math.inf).log_softmax(1)
    by_anchor = (log_p * positives).sum(1)
    optimizer.zero_grad()
    (-by_anchor.mean()).backward()
    optimizer.step()
    print(by_anchor.detach().nanmean().item())
