"""Policy gradient over the cards in hand, watching the drift from the first policy."""
import copy

import torch
from torch import nn
from torch.distributions import Categorical, kl_divergence

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
reference = copy.deepcopy(policy)
opt = torch.optim.Adam(policy.parameters(), lr=1e-2, foreach=True)

for _ in range(8):
    hand = (torch.rand(16, 8) > 0.6).float().scatter(1, torch.randint(8, (16, 1)), 1.0)
    choice = Categorical(logits=policy(hand) + hand.log())
    card = choice.sample()
    loss = -(choice.log_prob(card) * (card - 3.5)).mean() - 0.01 * choice.entropy().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    with torch.no_grad():
        drift = kl_divergence(choice, Categorical(logits=reference(hand) + hand.log())).mean()
print("final loss", loss.item(), "drift", drift.item())
