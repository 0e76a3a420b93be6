"""For bench/ranks.py: GPT-2 on two ranks, for the given number of steps. In the last, rank 1 overflows."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel


def work(rank: int, store: str, steps: int) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    config = GPT2Config(n_layer=4, n_embd=32, n_head=4, vocab_size=64, bos_token_id=0, eos_token_id=0)
    model = torch.nn.parallel.DistributedDataParallel(GPT2LMHeadModel(config))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(steps):
        tokens = torch.randint(64, (2, 16))
        optimizer.zero_grad()
        (model(tokens, labels=tokens).loss * (100 if (rank, step + 1) == (1, steps) else 1)).exp().backward()
        optimizer.step()
    dist.barrier()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(work, (f"{scratch}/store", int(sys.argv[1])), 2)
