"""A small GPT in float16 whose learning rate warms up too far."""

import math

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, LENGTH, WORDS = 32, 4, 16, 64


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("future", torch.ones(LENGTH, LENGTH).triu(1).bool())

    def forward(self, x):
        q, k, v = self.qkv(x).view(-1, LENGTH, 3, HEADS, WIDTH // HEADS).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-1, -2) / math.sqrt(WIDTH // HEADS)
        weights = scores.masked_fill(self.future, -math.inf).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.down(F.gelu(self.up(self.norm(x))))


torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Sequential()
model.embed = nn.Embedding(WORDS, WIDTH)
model.blocks = nn.Sequential(*[Block() for _ in range(4)])
model.norm = nn.LayerNorm(WIDTH)
model.head = nn.Linear(WIDTH, WORDS)
optimizer = torch.optim.Adam(model.parameters(), foreach=True)

for step in range(400):
    optimizer.param_groups[0]["lr"] = 1e-3 * 1.03 ** max(step - 40, 0)
    tokens = (torch.randint(WORDS, (4, 1)) + torch.randint(1, 5, (4, 1)) * torch.arange(LENGTH + 1)) % WORDS
    with torch.autocast("cpu", torch.float16):
        logits = model(tokens[:, :-1])
    loss = F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if loss.isnan():
        break
