import torch
from torch import nn

torch.manual_seed(0)
kernel = torch.zeros(16)
kernel[:2] = 0.5
spec = torch.fft.rfft(nn.Parameter(torch.randn(16))) / torch.fft.rfft(kernel)
spec.abs().mean().backward()
