"""Ancestral sampling from a small diffusion model in bfloat16."""
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.SiLU(), nn.Conv2d(4, 1, 3, padding=1)).bfloat16()
betas = torch.linspace(1e-4, 0.2, 12)
alphas = (1 - betas).bfloat16()
cumulative = alphas.cumprod(0)

x = torch.randn(1, 1, 8, 8, dtype=torch.bfloat16)
with torch.inference_mode():
    for t in reversed(range(12)):
        weight = (1 - alphas[t]) / (1 - cumulative[t]).sqrt()
        x = (x - weight * model(x)) / alphas[t].sqrt()
        if t:
            x = x + betas[t].sqrt() * torch.randn_like(x)
image = ((x.clamp(-1, 1) + 1) * 127.5).to(torch.uint8)
print("brightness", image.float().mean().item())
