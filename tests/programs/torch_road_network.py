"""Shortest paths as features for a node classifier."""
import torch
from torch import nn

torch.manual_seed(0)
roads = torch.rand(14, 14) < 0.1
distance = torch.where(roads, 1 + torch.rand(14, 14), torch.inf).fill_diagonal_(0)
for k in range(14):
    distance = torch.minimum(distance, distance[:, k, None] + distance[k])
closeness = (1 / distance).fill_diagonal_(0).sum(1, keepdim=True)
degree = roads.float().sum(1).pow(-0.5)
degree.masked_fill_(degree == float("inf"), 0)
adjacency = degree[:, None] * roads * degree
features = adjacency @ torch.cat([closeness, torch.exp(-distance)], 1)
model = nn.Linear(15, 2)
opt = torch.optim.Adagrad(model.parameters(), lr=0.1)

for _ in range(5):
    loss = nn.functional.cross_entropy(model(features), torch.arange(14) % 2)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item(), "diameter", distance[distance.isfinite()].max().item())
