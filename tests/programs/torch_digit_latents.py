"""A small variational autoencoder."""
import torch
from torch import nn

torch.manual_seed(0)
data = torch.rand(6, 16, 20)
data[4, 9] *= 4095
encoder = nn.Sequential(nn.Linear(20, 16), nn.ReLU(), nn.Linear(16, 8))
decoder = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 20))
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=1e-3)

for x in data:
    mean, log_variance = encoder(x).chunk(2, -1)
    variance = log_variance.exp()
    z = mean + torch.randn_like(mean) * (variance + 1e-8).sqrt()
    divergence = 0.5 * (mean.square() + variance - log_variance - 1).sum(-1).mean()
    loss = nn.functional.mse_loss(decoder(z), x) + divergence
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
