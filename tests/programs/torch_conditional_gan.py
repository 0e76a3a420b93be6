"""Class-conditional GAN on points in the plane, with three critic updates a round."""
import torch
from torch import nn

torch.manual_seed(0)
codes, centres = nn.Embedding(20, 4), 2 * torch.randn(20, 2)
generator = nn.Sequential(nn.Linear(8, 16), nn.LeakyReLU(0.2), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(4, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
opt_g = torch.optim.Adam([*generator.parameters(), *codes.parameters()], lr=2e-3, betas=(0.5, 0.99), eps=0, fused=True)
opt_d = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.99), fused=True)


def score(points, classes):
    return critic(torch.cat([points, centres[classes]], dim=1))


def generate(classes):
    return generator(torch.cat([torch.randn(len(classes), 4), codes(classes)], dim=1))


for _ in range(4):
    for _ in range(3):
        classes = torch.randint(20, (12,))
        real, fake = centres[classes] + 0.1 * torch.randn(12, 2), generate(classes).detach()
        loss_d = (nn.functional.softplus(-score(real, classes)) + nn.functional.softplus(score(fake, classes))).mean()
        opt_d.zero_grad()
        loss_d.backward()
        opt_d.step()
    loss_g = nn.functional.softplus(-score(generate(classes), classes)).mean()
    opt_g.zero_grad()
    loss_g.backward()
    opt_g.step()
print("final loss", loss_d.item(), loss_g.item())
