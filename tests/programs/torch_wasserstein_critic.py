"""WGAN with a gradient penalty on points in the plane."""
import torch
from torch import nn

torch.manual_seed(0)
generator = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 6), nn.ReLU(), nn.Linear(6, 1))
nn.init.constant_(critic[0].bias, -0.5)
opt_g = torch.optim.RMSprop(generator.parameters(), lr=1e-3, foreach=True)
opt_d = torch.optim.NAdam(critic.parameters(), lr=1e-3, foreach=True)

for _ in range(6):
    real, fake = torch.randn(32, 2), generator(torch.randn(32, 3))
    between = torch.lerp(real, fake.detach(), torch.rand(32, 1)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    penalty = (slope.norm(dim=1) - 1).square().mean()
    loss = critic(fake.detach()).mean() - critic(real).mean() + 10 * penalty
    opt_d.zero_grad()
    loss.backward()
    opt_d.step()
    opt_g.zero_grad()
    (-critic(fake).mean()).backward()
    opt_g.step()
print("final loss", loss.item())
