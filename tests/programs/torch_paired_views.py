"""Contrastive training on two views of each item."""
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 8))
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)
partner = torch.arange(16).roll(8)

for _ in range(6):
    x = torch.randn(8, 8)
    z = nn.functional.normalize(model(torch.cat([x, x + 0.1 * torch.randn_like(x)])), dim=-1)
    similarity = z @ z.T
    similarity.fill_diagonal_(float("-inf"))
    logits = similarity / 0.1
    hardest = logits.scatter(1, partner[:, None], float("-inf")).amax(1)
    loss = nn.functional.cross_entropy(logits, partner) + 0.01 * hardest.mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item(), "accuracy", (logits.argmax(1) == partner).float().mean().item())
