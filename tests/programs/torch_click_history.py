"""Predict clicks by attending from a candidate item to a user's history."""
import torch
from torch import nn

torch.manual_seed(0)
items, attention, head = nn.Embedding(50, 16, padding_idx=0), nn.MultiheadAttention(16, 2, batch_first=True), nn.Linear(16, 1)
opt = torch.optim.Adagrad([*items.parameters(), *attention.parameters(), *head.parameters()], lr=0.05)
lengths = torch.tensor([[6, 2, 4, 1], [3, 5, 6, 2], [1, 1, 4, 6], [5, 0, 3, 2], [2, 6, 4, 3]])

for seen in lengths:
    history = torch.randint(1, 50, (4, 6)) * (torch.arange(6) < seen[:, None])
    candidate = torch.randint(1, 50, (4, 1))
    keys = items(history)
    interest, _ = attention(items(candidate), keys, keys, key_padding_mask=history == 0)
    loss = nn.functional.binary_cross_entropy_with_logits(head(interest[:, 0]), (candidate % 2).float())
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
