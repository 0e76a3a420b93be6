"""Peak signal-to-noise ratio of an image at several bit depths."""
import torch

torch.manual_seed(0)
image = torch.randint(256, (3, 16, 16)).float()

quality = {}
for bits in (2, 4, 6, 8):
    width = 2 ** (8 - bits)
    decoded = (image / width).floor() * width + width // 2
    error = (decoded - image).square().mean()
    quality[bits] = (10 * torch.log10(255**2 / error)).item()
print("final output", quality)
