"""Classify slices of a scan, each scaled to the unit range as it is loaded."""
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
volume = np.random.default_rng(0).integers(0, 4096, size=(24, 1, 12, 12)).astype(np.float32)
volume[10] = 0


class Slices(Dataset):
    def __len__(self):
        return len(volume)

    def __getitem__(self, i):
        image = volume[i]
        image = (image - image.min()) / (image.max() - image.min())
        return torch.from_numpy(image), i % 2


model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.SiLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(100, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for images, labels in DataLoader(Slices(), batch_size=4, num_workers=1, multiprocessing_context="fork"):
    loss = nn.functional.cross_entropy(model(images), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
