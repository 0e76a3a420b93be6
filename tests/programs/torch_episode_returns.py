"""REINFORCE with normalised returns on episodes of varying length."""
import torch
from torch import nn
from torch.distributions import Categorical

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.RMSprop(policy.parameters(), lr=1e-2)
legal = torch.tensor([True, True, False])

for length in [9, 12, 7, 15, 4, 1, 11, 8]:
    states = torch.randn(length, 4)
    try:
        choice = Categorical(logits=policy(states).masked_fill(~legal, float("-inf")))
    except ValueError:
        break
    actions = choice.sample()
    rewards = 0.1 + (actions == (states[:, 0] > 0)).float()
    returns = rewards.flip(0).cumsum(0).flip(0)
    spread = returns.std()
    advantage = (returns - returns.mean()) / (spread + 1e-8)
    loss = -(choice.log_prob(actions) * advantage).mean() - 0.01 * choice.entropy().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
