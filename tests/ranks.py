"""Runs a function on several ranks, over gloo on loopback or, in the mode "gpu", over NCCL."""

import contextlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from fork_server import imitate_a_gpu
from torch import nn

import whynan


def _rank(rank, work, count, mode):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if mode == "python":
        os.environ["CXX"] = "no-such-compiler"
    if mode == "deferred":
        imitate_a_gpu()
    if mode == "gpu":
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        torch.cuda.set_device(rank)
    torch.set_num_threads(1)
    store = Path(f"store-{mode}").absolute().as_uri()
    level = "sentinel" if mode == "sentinel" else None
    with whynan.watch(out=f"trace/{rank}", level=level) if mode else contextlib.nullcontext():
        dist.init_process_group(
            "nccl" if mode == "gpu" else "gloo", init_method=store, rank=rank, world_size=count
        )
        torch.manual_seed(0)
        Path(f"result-{mode}-{rank}").write_text(repr(work(rank)))
        dist.barrier()


def launch(work, count, *modes):
    """Once for each mode; None is unwatched. Each rank has a trace folder of its own, as on a local disk."""
    for mode in modes:
        torch.multiprocessing.start_processes(_rank, (work, count, mode), count, start_method="fork")


class Masked(nn.Module):
    """Keeps a -inf mask in a buffer, which DDP broadcasts before every step."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 2)
        self.register_buffer("mask", torch.tensor([0.0] * 5 + [-torch.inf]))

    def forward(self, x):
        return self.last((self.first(x) + self.mask).softmax(-1))


def _device():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


def parallel(model, engine):
    model.to(_device())
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = dist.device_mesh.init_device_mesh(_device(), (dist.get_world_size(),))
    if engine == "tensor parallel":
        return parallelize_module(model, mesh, {"*": ColwiseParallel(output_layouts=Replicate())})
    for layer in model.children():
        if isinstance(layer, nn.Linear):
            fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, loss_of, steps=4, optimizer=torch.optim.AdamW):
    """Returns the bytes of this rank's weights."""
    opt = optimizer(model.parameters(), lr=0.05)
    torch.manual_seed(dist.get_rank())
    for step in range(steps):
        opt.zero_grad()
        loss_of(model(torch.randn(8, 6).to(_device())), step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
    shards = (getattr(weight, "_local_tensor", weight) for weight in model.parameters())
    return b"".join(shard.detach().cpu().numpy().tobytes() for shard in shards)
