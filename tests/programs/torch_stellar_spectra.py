"""Match stellar spectra, in watts a band, to templates by cosine similarity."""
import torch
from torch import nn

torch.manual_seed(0)
templates = nn.functional.normalize(torch.rand(5, 24) ** 3, dim=1)
kinds = torch.tensor([3, 1, 4, 2, 0, 3])
luminosity = torch.tensor([2e16, 5e17, 4e26, 8e15, 1e17, 9e25])
spectra = (luminosity[:, None] * (templates[kinds] + 0.01 * torch.rand(6, 24))).bfloat16()

shapes = nn.functional.normalize(spectra, dim=1)
similarity = shapes @ templates.bfloat16().T
print("final output", similarity.argmax(1).tolist())
