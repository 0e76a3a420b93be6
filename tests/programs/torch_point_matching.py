"""Fit a point cloud with Sinkhorn iterations and an annealed regulariser."""
import torch

torch.manual_seed(0)
target = torch.rand(12, 2)
start = torch.rand(12, 2)
start[7] = 3.0
points = start.requires_grad_()
opt = torch.optim.SGD([points], lr=0.01)
mass = torch.full((12,), 1 / 12)

for epsilon in (4.0, 2.0, 1.0, 0.05, 0.02):
    cost = torch.cdist(points, target).square()
    with torch.no_grad():
        kernel = torch.exp(-cost / epsilon)
        v = torch.ones(12)
        for _ in range(10):
            u = mass / (kernel @ v)
            v = mass / (kernel.T @ u)
        plan = u[:, None] * kernel * v
    loss = (plan * cost).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
