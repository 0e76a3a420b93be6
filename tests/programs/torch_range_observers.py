"""Train, checkpoint, then record activation ranges for quantisation."""
import copy
import io

import torch
from torch import nn

torch.manual_seed(0)


class Observer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("low", torch.tensor(float("inf")))
        self.register_buffer("high", torch.tensor(float("-inf")))

    def forward(self, x):
        if not self.training:
            self.low.copy_(torch.minimum(self.low, x.min()))
            self.high.copy_(torch.maximum(self.high, x.max()))
        return x


model = nn.Sequential(nn.Linear(6, 12), Observer(), nn.ReLU(), nn.Linear(12, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, fused=True)
for _ in range(6):
    x = torch.randn(16, 6)
    loss = nn.functional.mse_loss(model(x), x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()

file = io.BytesIO()
torch.save({"model": model.state_dict(), "best": torch.tensor(float("inf"))}, file)
saved = torch.load(io.BytesIO(file.getvalue()))
deployed, best = copy.deepcopy(model).eval(), saved["best"]
deployed.load_state_dict(saved["model"])
with torch.no_grad():
    for x in torch.randn(3, 16, 6):
        error = nn.functional.mse_loss(deployed(x), x[:, :1])
        if error.item() < best.item():
            best = error
print("final loss", best.item(), "step size", ((deployed[1].high - deployed[1].low) / 255).item())
