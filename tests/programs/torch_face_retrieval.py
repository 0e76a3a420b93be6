"""Generalised-mean pooling on the features of a small timm backbone."""
import timm
import torch
from torch import nn

torch.manual_seed(0)
backbone = timm.create_model("test_efficientnet", num_classes=0)
head = nn.Linear(backbone.num_features, 4)
opt = torch.optim.AdamW([*backbone.parameters(), *head.parameters()], lr=1e-3)

for _ in range(2):
    maps = backbone.forward_features(torch.randn(4, 3, 64, 64))
    powered = maps.pow(2.5)
    pooled = powered.mean((2, 3)).pow(1 / 2.5)
    loss = nn.functional.cross_entropy(head(pooled), torch.arange(4))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
