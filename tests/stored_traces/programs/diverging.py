"""Leaves loss scales, an early warning, a fault and its reproducer."""

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False))
optimizer, eye = torch.optim.SGD(model.parameters()), torch.eye(8)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
for step in range(45):
    optimizer.param_groups[0]["lr"] = 0.01 if step < 10 else 288
    optimizer.zero_grad()
    loss = (model(eye) - eye).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
