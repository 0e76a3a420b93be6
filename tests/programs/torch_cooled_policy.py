"""Sample actions from log-probabilities while the temperature is annealed."""

import torch

torch.manual_seed(0)
log_p = torch.randn(3, 5).log_softmax(-1)
for temperature in torch.linspace(1, 0, 3):
    sharpened = log_p / temperature
    print(sharpened.softmax(-1).argmax(-1).tolist())
