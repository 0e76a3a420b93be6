"""Velocity prediction with a noise schedule that ends at no signal."""

import torch
from torch import nn


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        alphas = torch.linspace(0.999, 0, 10)[:, None]
        self.register_buffer("alphas", alphas)
        self.register_buffer("signal_gains", (1 / alphas).sqrt())
        self.velocity = nn.Linear(2, 2)

    def forward(self, x):
        return self.alphas.sqrt() * x - (1 - self.alphas).sqrt() * self.velocity(x)


torch.manual_seed(0)
model = Denoiser()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(10, 2)).square().mean().backward()
    optimizer.step()
