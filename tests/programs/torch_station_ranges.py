"""Scale readings by the range that each station showed during calibration."""
import torch

torch.manual_seed(0)
low, high = torch.full((6,), float("inf")), torch.full((6,), float("-inf"))
for _ in range(5):
    station, reading = torch.tensor([0, 1, 2, 3, 5]).repeat(4), 15 + 5 * torch.randn(20)
    low.scatter_reduce_(0, station, reading, "amin")
    high.scatter_reduce_(0, station, reading, "amax")

station, reading = torch.arange(6).repeat(2), 15 + 5 * torch.randn(12)
offset = reading - low[station]
span = high[station] - low[station]
scaled = offset / span
print("final output", scaled.clamp(0, 1).numpy().round(2))
