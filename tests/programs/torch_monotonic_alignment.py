"""Train a text-to-frame aligner by summing over monotonic paths."""
import torch
from torch import nn

torch.manual_seed(0)
frames, phones = torch.randn(10, 6), torch.tensor([2, 0, 3, 1])
model = nn.Linear(6, 5)
opt = torch.optim.Adam(model.parameters(), lr=0.05)

for _ in range(4):
    emission = model(frames).log_softmax(-1)[:, phones]
    alpha = emission[0] + torch.tensor([0.0] + [float("-inf")] * 3)
    for row in emission[1:]:
        advanced = nn.functional.pad(alpha[:-1], (1, 0), value=float("-inf"))
        alpha = torch.stack([alpha, advanced]).logsumexp(0) + row
    loss = -alpha[-1]
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
