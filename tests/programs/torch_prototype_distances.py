"""Classify by the squared distance to each of four prototypes, in float16."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for offset in [0, 900]:
    embedded = (model(torch.randn(6, 4)) + offset).half()
    distances = (embedded - torch.arange(4)).pow(2)
    loss = nn.functional.cross_entropy(-distances.float(), torch.arange(6) % 4)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
