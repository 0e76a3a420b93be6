"""Behaviour cloning of a bounded action with a squashed Gaussian policy."""
import torch
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

torch.manual_seed(0)
states = torch.randn(6, 16, 4)
commands = 0.7 * states[..., :2]
commands[4, 3, 1] = 11.0
actions = commands.tanh()
policy = nn.Linear(4, 4)
opt = torch.optim.Adam(policy.parameters(), lr=1e-2)

for state, action in zip(states, actions):
    mean, log_std = policy(state).chunk(2, -1)
    base = Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
    squashed = TransformedDistribution(base, TanhTransform(), validate_args=False)
    loss = -squashed.log_prob(action).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
