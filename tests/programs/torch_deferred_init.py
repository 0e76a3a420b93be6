"""Build a model on the meta device, load its backbone and train a new head."""
import torch
from safetensors.torch import load, save
from torch import nn

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)


def backbone():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())


published = save(backbone().state_dict())
with torch.device("meta"):
    model = nn.Sequential(backbone(), nn.LayerNorm(64), nn.Linear(64, 3))
model.to_empty(device="cpu")
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
model[0].load_state_dict(load(published))
model[1].reset_parameters()
for rows in model[2].weight.data.chunk(3):
    nn.init.trunc_normal_(rows, std=0.02)
model[2].bias.data = torch.zeros(3)

for _ in range(5):
    loss = nn.functional.cross_entropy(model(torch.randn(8, 1, 6, 6)), torch.randint(3, (8,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
