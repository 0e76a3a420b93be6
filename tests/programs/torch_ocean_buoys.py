"""Recurrent gap filling for buoy records in which some readings are missing."""
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
rng = np.random.default_rng(0)
energy, plankton = rng.gamma(2.0, size=(24, 10)), rng.poisson(2.0, size=(24, 10))
energy[rng.random(energy.shape) < 0.2] = -999
records = torch.tensor(np.stack([np.sqrt(energy), np.log(plankton)], axis=-1), dtype=torch.float32)

rnn, head = nn.RNN(4, 12, batch_first=True), nn.Linear(12, 2)
opt = torch.optim.Adam([*rnn.parameters(), *head.parameters()], lr=1e-2)
for (batch,) in DataLoader(TensorDataset(records), batch_size=4, shuffle=True):
    batch = (batch - 1.0) / 0.5
    known = batch.isfinite()
    x = torch.cat([torch.where(known, batch, 0.0), known.float()], dim=-1)
    residual = head(rnn(x[:, :-1])[0]) - batch[:, 1:]
    loss = residual[known[:, 1:]].square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item(), "median height", records[..., 0].nanmedian().item())
