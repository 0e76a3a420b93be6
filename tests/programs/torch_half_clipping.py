"""Train a float16 layer with gradient clipping, on batches of which one is in the wrong units."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(64, 64, bias=False).half()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for gain in [1, 2000, 1]:
    optimizer.zero_grad()
    model(torch.ones(1, 64).half() * gain).float().sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
