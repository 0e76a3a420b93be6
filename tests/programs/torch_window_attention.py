"""Language model with a length curriculum and sliding-window attention."""
import torch
from torch import nn

torch.manual_seed(0)
WINDOW = 8
embed, qkv, head = nn.Embedding(30, 16), nn.Linear(16, 48), nn.Linear(16, 30)
opt = torch.optim.AdamW([*embed.parameters(), *qkv.parameters(), *head.parameters()], lr=1e-2)


def attention_bias(length):
    bias = torch.full((length, length), float("-inf")).triu(1)
    if length > WINDOW:
        distant = torch.ones(length, length).tril(-WINDOW)
        hidden = distant * float("-inf")
        bias = bias + hidden
    return bias


for length in [4, 4, 8, 8, 12, 12]:
    tokens = torch.randint(30, (3, length + 1))
    q, k, v = qkv(embed(tokens[:, :-1])).view(3, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
    mixed = nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=attention_bias(length))
    logits = head(mixed.transpose(1, 2).flatten(2))
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
