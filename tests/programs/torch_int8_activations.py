"""Quantisation-aware training with per-row int8 activations."""
import torch
from torch import nn

torch.manual_seed(0)


class FakeQuantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        scale = x.abs().amax(dim=1, keepdim=True) / 127
        levels = x / scale
        codes = levels.round().clamp(-127, 127).to(torch.int8)
        return codes.float() * scale

    @staticmethod
    def backward(ctx, grad):
        return grad


counts = torch.poisson(torch.full((8, 16, 20), 2.0))
counts[5, 7] = 0
first, second = nn.Linear(20, 32, bias=False), nn.Linear(32, 2)
opt = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.02)
for x in counts:
    logits = second(FakeQuantise.apply(first(x).relu()))
    loss = nn.functional.cross_entropy(logits, (x[:, 0] > x[:, 1]).long())
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
