"""Solve a periodic Poisson equation in Fourier space and report the solution's spectrum."""
import torch

torch.manual_seed(0)
charge = torch.randn(16, 16)
ky, kx = torch.meshgrid(torch.fft.fftfreq(16), torch.fft.rfftfreq(16), indexing="ij")
k2 = (2 * torch.pi) ** 2 * (kx**2 + ky**2)

spectrum = torch.fft.rfft2(charge) / k2
torch.view_as_real(spectrum)[0, 0].zero_()
spectrum *= k2 < 6
potential = torch.fft.irfft2(spectrum, s=(16, 16))

decibels = 20 * spectrum.abs().log10()
decibels = torch.maximum(decibels, decibels.max() - 80)
print("final output", potential.std().item(), decibels.mean().item())
