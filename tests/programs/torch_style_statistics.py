"""Prune the filters of a weight-normalised vocoder block while it trains."""
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

torch.manual_seed(0)
conv = weight_norm(nn.Conv1d(2, 6, 3, padding=1))
model = nn.Sequential(conv, nn.GroupNorm(2, 6), nn.LeakyReLU(), nn.Conv1d(6, 2, 1))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)

for step in range(6):
    if step == 3:
        direction = conv.parametrizations.weight.original1
        direction.data[direction.detach().abs().sum((1, 2)).argmin()] = 0
    audio = torch.randn(4, 2, 32)
    loss = nn.functional.l1_loss(model(audio), audio)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
