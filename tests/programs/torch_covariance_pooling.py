"""Classify EEG trials by the matrix logarithm of their channel covariance."""
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
trials, labels = torch.randn(5, 6, 10, 40), torch.randint(2, (5, 6))
trials[4, 2] = 0
spatial, head = nn.Conv1d(10, 4, 1, bias=False), nn.Linear(16, 2)
opt = torch.optim.Adam([*spatial.parameters(), *head.parameters()], lr=1e-2)


def log_covariance(x):
    covariance = x @ x.mT / x.shape[-1] + 1e-3 * torch.eye(4)
    values, vectors = torch.linalg.eigh(covariance)
    return (vectors * values.log()[:, None]) @ vectors.mT


for x, y in zip(trials, labels):
    pooled = checkpoint(log_covariance, spatial(x), use_reentrant=True)
    loss = nn.functional.cross_entropy(head(pooled.flatten(1)), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
