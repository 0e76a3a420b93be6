"""Message passing with max aggregation, trained with fake quantisation."""
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize

torch.manual_seed(0)
message, readout, quantise = nn.Linear(4, 6), nn.Linear(6, 1), FakeQuantize()
opt = torch.optim.Adamax([*message.parameters(), *readout.parameters()], lr=0.02)

for _ in range(5):
    atoms = torch.randn(10, 4)
    source, target = torch.randint(10, (2, 12))
    pooled = torch.full((10, 6), -torch.inf).scatter_reduce(
        0, target[:, None].expand(-1, 6), message(atoms)[source], "amax"
    )
    pooled = pooled.masked_fill(pooled.isneginf(), 0)
    loss = (readout(quantise(pooled)).mean() - 1).square()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
