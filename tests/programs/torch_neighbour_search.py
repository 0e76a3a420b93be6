"""Nearest neighbours among other sellers' listings, one thread a shard."""
import threading

import torch

torch.manual_seed(0)
points, seller = torch.randn(24, 6), torch.arange(24) % 4
nearest = torch.full((24, 3), float("nan"))


def search(rows):
    with torch.inference_mode():
        best = torch.full((12, 3), float("inf"))
        for block, owners in zip(points.split(2), seller.split(2)):
            distance = torch.cdist(points[rows], block)
            distance[seller[rows, None] == owners] = float("inf")
            best = torch.cat([best, distance], dim=1).sort(dim=1).values[:, :3]
        nearest[rows] = best


threads = [threading.Thread(target=search, args=(slice(start, start + 12),)) for start in (0, 12)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print("final output", nearest.numpy().mean(0))
