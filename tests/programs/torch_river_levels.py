"""Forecast river levels from sequences of uneven length with an LSTM."""
import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

torch.manual_seed(0)
rng = np.random.default_rng(0)
records = [[rng.normal(size=(n, 2)).tolist() for n in (5, 9, 7)] for _ in range(6)]
records[3][2][4][1] = float("nan")
lstm, head = nn.LSTM(2, 8, num_layers=2), nn.Linear(8, 1)
weights = [*lstm.parameters(), *head.parameters()]
opt = torch.optim.RMSprop(weights, lr=1e-3)

for batch in records:
    sequences = [torch.tensor(rows) for rows in batch]
    _, (hidden, _) = lstm(pack_sequence(sequences, enforce_sorted=False))
    loss = nn.functional.smooth_l1_loss(head(hidden[-1]), torch.ones(3, 1))
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_value_(weights, 1.0)
    opt.step()
print("final loss", loss.item())
