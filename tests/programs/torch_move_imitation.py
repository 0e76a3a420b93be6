"""Imitate recorded moves among the legal ones, accumulating gradients."""
import torch
from torch import nn

torch.manual_seed(0)
ACCUMULATE = 4
boards, moves = torch.randn(16, 8, 12), torch.randint(9, (16, 8))
legal = (torch.rand(16, 8, 9) > 0.5).scatter(2, moves[..., None], True)
moves[9, 5] = legal[9, 5].int().argmin()
model = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 9))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)

for i, (board, allowed, move) in enumerate(zip(boards, legal, moves)):
    logits = model(board).masked_fill(~allowed, float("-inf"))
    loss = nn.functional.cross_entropy(logits, move)
    (loss / ACCUMULATE).backward()
    if (i + 1) % ACCUMULATE == 0:
        opt.step()
        opt.zero_grad()
print("final loss", loss.item())
