"""Learn a colour correction ahead of a hybrid log-gamma curve."""
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
frames = 0.02 + torch.rand(6, 2, 3, 8, 8)
frames[3, 1, :, 0, 0] = 0
gain = nn.Parameter(torch.ones(3, 1, 1))
opt = torch.optim.SGD([gain], lr=0.2)


def encode(light):
    shadows = 2 * light
    highlights = 0.5 + 0.25 * torch.log(4 * light)
    return torch.where(light > 0.25, highlights, shadows)


for frame in frames:
    signal = checkpoint(lambda x: encode(gain * x), frame, use_reentrant=False)
    loss = nn.functional.mse_loss(signal, encode(1.3 * frame))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
