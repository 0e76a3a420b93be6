"""Fit a spring potential to measured forces, with a penalty on the energy's gradient."""
import torch
from torch import nn

torch.manual_seed(0)
extensions = torch.randn(7, 16, 1)
extensions[4, 5] = 0
compliance = nn.Parameter(torch.tensor(0.8))
correction = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam([compliance, *correction.parameters()], lr=1e-2)

for batch in extensions:
    x = batch.clone().requires_grad_()
    strain = (compliance * x).abs()
    elastic = strain.pow(1.5)
    energy = (elastic + correction(x)).sum()
    (slope,) = torch.autograd.grad(energy, x, create_graph=True)
    loss = (slope - 1.2 * batch).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
