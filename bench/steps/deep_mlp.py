"""10,000 steps of a narrow model with 64 modules."""

import torch
from torch import nn

torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Sequential(*[layer for _ in range(32) for layer in (nn.Linear(8, 8), nn.Tanh())])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=True)
for _ in range(10_000):
    batch = torch.randn(4, 8)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
