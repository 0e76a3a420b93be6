"""Fit the probabilities of four gates against a prior that rules one out."""

import torch
from torch.distributions import Bernoulli, kl_divergence

logits = torch.zeros(4, requires_grad=True)
prior = Bernoulli(torch.tensor([0.5, 0.1, 0.0, 0.3]))
optimizer = torch.optim.Adam([logits])
for _ in range(2):
    divergence = kl_divergence(Bernoulli(logits=logits), prior)
    loss = divergence.sum() + (logits - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
