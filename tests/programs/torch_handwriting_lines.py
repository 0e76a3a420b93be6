"""Bidirectional LSTM over packed pen strokes, trained with CTC."""
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

torch.manual_seed(0)
lstm, head = nn.LSTM(3, 12, bidirectional=True), nn.Linear(24, 9)
params = [*lstm.parameters(), *head.parameters()]
opt = torch.optim.Adam(params, lr=1e-2)

for lengths in torch.tensor([[14, 12, 10], [14, 11, 3], [14, 13, 9], [14, 10, 2], [14, 12, 12]]):
    strokes, text = torch.randn(14, 3, 3), torch.randint(1, 9, (3, 5))
    hidden, _ = pad_packed_sequence(lstm(pack_padded_sequence(strokes, lengths))[0])
    loss = nn.functional.ctc_loss(head(hidden).log_softmax(-1), text, lengths, torch.full((3,), 5), zero_infinity=True)
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(params, 5.0, norm_type=float("inf"))
    opt.step()
print("final loss", loss.item())
