"""Predict next-day turnover, in trillions, from the last five days."""
import torch
from torch import nn

torch.manual_seed(0)
turnover = torch.rand(12, 16, 5)
targets = turnover.mean(-1, keepdim=True)
turnover[6, 3] *= 5e12
model = nn.Linear(5, 1)
nn.init.constant_(model.weight, 0.5)
opt = torch.optim.Adam(model.parameters(), lr=0.02, foreach=True)

for x, y in zip(turnover, targets):
    loss = nn.functional.mse_loss(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
