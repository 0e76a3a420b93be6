"""Estimate the delay of each microphone with GCC-PHAT, one job a channel."""
from concurrent.futures import ThreadPoolExecutor

import torch

torch.manual_seed(0)
source = torch.randn(256)
gains = [1.0, 0.7, 0.4, 0.0, 0.9]
channels = [gain * (source.roll(3 + 2 * i) + 0.05 * torch.randn(256)) for i, gain in enumerate(gains)]


@torch.inference_mode()
def delay(channel):
    cross = torch.fft.rfft(channel) * torch.fft.rfft(source).conj()
    whitened = cross / cross.abs()
    return int(torch.fft.irfft(whitened).argmax())


with ThreadPoolExecutor(2) as pool:
    delays = list(pool.map(delay, channels))
print("final output", delays)
