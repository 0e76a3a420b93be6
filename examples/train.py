"""Learns to place similar items close together. It ends with a NaN loss; `whynan run train.py` says why."""

import torch
from torch import nn


class Distance(nn.Module):
    def forward(self, a, b):
        squared = ((a - b) ** 2).sum(-1)
        dist = torch.sqrt(squared)
        return dist


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 16), nn.GELU(), nn.Linear(16, 4)
        )
        self.head = Distance()

    def forward(self, left, right):
        return self.head(self.encoder(left), self.encoder(right))


torch.manual_seed(3)
items = torch.randn(300, 10)
model = Siamese()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for step in range(40):
    left, right = torch.randint(len(items), (2, 16))
    dist = model(items[left], items[right])
    loss = torch.where(left % 3 == right % 3, dist, torch.relu(1 - dist)).mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if step % 10 == 9:
        print(f"step {step}: loss {loss.item():.4f}")
