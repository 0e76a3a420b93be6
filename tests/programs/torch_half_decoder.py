"""Score tokens with a small float16 decoder block."""
import torch
from torch import nn

torch.manual_seed(0)


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        squares = x.pow(2)
        return self.weight * x * torch.rsqrt(squares.mean(-1, keepdim=True) + 1e-5)


model = nn.Sequential(nn.Embedding(40, 32), RMSNorm(32), nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 40))
with torch.no_grad():
    model[0].weight[1, 7] = 900.0
model.half().eval()

tokens = torch.tensor([1, 12, 7, 33, 25, 4, 18, 9])
with torch.inference_mode():
    loss = nn.functional.cross_entropy(model(tokens[:-1]).float(), tokens[1:])
print("final loss", loss.item())
