"""Encode padded sets with attention and max pooling."""
import torch
from torch import nn

torch.manual_seed(0)
attention, head = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, 1)
opt = torch.optim.AdamW([*attention.parameters(), *head.parameters()], lr=1e-2)
sizes = torch.tensor([5, 0, 3, 1])
padding = torch.arange(5) >= sizes[:, None]


def predict(hidden):
    pooled = hidden.masked_fill(padding[..., None], float("-inf")).amax(1)
    return head(torch.where(sizes[:, None] > 0, pooled, 0.0)).squeeze(1)


for _ in range(6):
    x = torch.randn(4, 5, 8)
    hidden, _ = attention(x, x, x, key_padding_mask=padding, need_weights=False)
    loss = nn.functional.mse_loss(predict(hidden), sizes.float())
    opt.zero_grad()
    loss.backward()
    opt.step()

attention.eval()
with torch.inference_mode():
    hidden, weights = attention(x, x, x, key_padding_mask=padding)
    print("final loss", loss.item(), predict(hidden), weights[sizes > 0].max().item())
