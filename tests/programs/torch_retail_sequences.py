"""LSTM forecast of daily sales from past sales and discounts."""
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
rng = np.random.default_rng(0)
units = rng.poisson(3, size=(32, 15)).astype(np.float32)
units[:, 6] = 0
rebate = units * rng.uniform(0, 0.3, size=units.shape).astype(np.float32)
units[21, 9] = -4


class Stores(Dataset):
    def __len__(self):
        return len(units)

    def __getitem__(self, i):
        level = np.log1p(units[i])
        discount = np.where(units[i] > 0, rebate[i] / units[i], 0)
        return np.stack([level[:-1], discount[:-1]], axis=1), level[-1:]


lstm, head = nn.LSTM(2, 16, batch_first=True), nn.Linear(16, 1)
opt = torch.optim.Adam([*lstm.parameters(), *head.parameters()], lr=1e-2)
for history, target in DataLoader(Stores(), batch_size=4):
    loss = nn.functional.huber_loss(head(lstm(history)[0][:, -1]), target)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
