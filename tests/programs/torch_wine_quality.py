"""Regression with a square-root decay of the learning rate."""
import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
x, y = torch.randn(50, 5), torch.randn(50, 1)
model = nn.Linear(5, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
epochs, batch_size = 2, 16
planned = epochs * (len(x) // batch_size)


def decay(step):
    return float(np.sqrt(1 - step / planned))


schedule = torch.optim.lr_scheduler.LambdaLR(opt, decay)
for _ in range(epochs):
    for inputs, targets in zip(x.split(batch_size), y.split(batch_size)):
        opt.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        opt.step()
        schedule.step()
print("final loss", nn.functional.mse_loss(model(x), y).item())
