"""Ordinal regression of income brackets, fitted with LBFGS."""
import math

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(80, 3)
edges = torch.tensor([-math.inf, -1.0, 0.0, 1.5, math.inf])
bracket = torch.bucketize(x[:, 0] - 0.5 * x[:, 1] + torch.randn(80), edges) - 1
lower, upper = edges[bracket], edges[bracket + 1]
model = nn.Linear(3, 1)
opt = torch.optim.LBFGS(model.parameters(), max_iter=6, line_search_fn="strong_wolfe")


def closure():
    opt.zero_grad()
    level = model(x).squeeze(1)
    loss = -(torch.sigmoid(upper - level) - torch.sigmoid(lower - level)).log().mean()
    loss.backward()
    return loss


for _ in range(3):
    loss = opt.step(closure)
print("final loss", loss.item())
