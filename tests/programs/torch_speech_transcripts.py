"""Convolutional and recurrent speech recogniser trained with CTC."""
import torch
from torch import nn

torch.manual_seed(0)
front, rnn, head = nn.Conv1d(8, 16, 4, stride=4), nn.GRU(16, 16), nn.Linear(16, 12)
opt = torch.optim.AdamW([*front.parameters(), *rnn.parameters(), *head.parameters()], lr=3e-3)
criterion = nn.CTCLoss()
frames = torch.tensor([[64, 60, 52], [64, 56, 48], [64, 64, 50], [64, 58, 16], [64, 52, 48], [64, 60, 56]])

for lengths in frames:
    audio, text = torch.randn(3, 8, 64), torch.randint(1, 12, (3, 6))
    hidden, _ = rnn(front(audio).permute(2, 0, 1))
    log_probs = head(hidden).log_softmax(-1)
    loss = criterion(log_probs, text, lengths // 4, torch.full((3,), 6))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
