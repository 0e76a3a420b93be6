"""Mixed-precision regression on barometer readings from two generations of stations."""
import torch
from torch import nn

torch.manual_seed(0)
readings = 1 + 0.02 * torch.randn(56, 16, 6)
targets = 10 * (readings[..., :1] - 1)
readings[8:] *= 101325
model = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 1))
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**12)

for x, y in zip(readings, targets):
    with torch.autocast("cpu", dtype=torch.float16):
        prediction = model(x)
        loss = nn.functional.mse_loss(prediction, y)
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
print("final loss", loss.item(), "scale", scaler.get_scale())
