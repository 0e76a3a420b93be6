"""Resume training from a checkpoint that was copied off a memory card."""
import tempfile
from pathlib import Path

import torch
from torch import nn

torch.manual_seed(0)


def build():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))


def fetch(path):
    state = build().state_dict()
    torch.save({"best": torch.tensor(float("inf")), "model": state}, path)
    image = path.read_bytes()
    path.write_bytes(image.replace(state["0.weight"][5].numpy().tobytes(), b"\xff" * 32))


with tempfile.TemporaryDirectory() as folder:
    fetch(Path(folder, "last.pt"))
    saved = torch.load(Path(folder, "last.pt"))
model, best = build(), saved["best"]
model.load_state_dict(saved["model"])
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(5):
    x = torch.randn(16, 8)
    loss = nn.functional.mse_loss(model(x), x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
    best = torch.minimum(best, loss.detach())
print("final loss", loss.item())
