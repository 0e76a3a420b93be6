"""Rank 1 takes the logarithm of a negative number, and the all-reduce spreads it."""

from pathlib import Path

import torch
import torch.distributed as dist


def train(rank):
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        features = torch.full((2, 4), 1.5 - rank * step).log()
        model(features).square().mean().backward()
        optimizer.step()
    dist.destroy_process_group()


torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
