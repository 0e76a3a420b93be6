"""A loop for the benchmarks. Runs as many steps as each input line says; answers in seconds."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

import torch
from torch import nn

Work = tuple[nn.Module, Callable[[], torch.Tensor]]


def gpt2() -> Work:
    from transformers import GPT2Config, GPT2LMHeadModel

    # A small vocabulary, or one matrix product would hide the cost of everything else.
    config = GPT2Config(
        n_layer=4, n_embd=256, n_head=4, n_positions=128, vocab_size=4096, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config)
    tokens = torch.randint(config.vocab_size, (8, 128))
    return model, lambda: model(tokens, labels=tokens).loss


def gpt2_124m() -> Work:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(use_cache=False))
    tokens = torch.randint(model.config.vocab_size, (8, 1024))
    return model, lambda: model(tokens, labels=tokens).loss


def mlp() -> Work:
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    inputs, targets = torch.randn(16, 16), torch.randint(4, (16,))
    return model, lambda: nn.functional.cross_entropy(model(inputs), targets)


WORKS = {"gpt2": gpt2, "gpt2_124m": gpt2_124m, "mlp": mlp}


def main() -> None:
    torch.manual_seed(0)
    name, *options = sys.argv[1:]
    device = "cuda" if "cuda" in options else "cpu"
    with torch.device(device):
        model, loss = WORKS[name]()
    if "compiled" in options:
        model.compile()
    if "bfloat16" in options:
        loss = torch.autocast(device, torch.bfloat16)(loss)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    torch.autograd.set_detect_anomaly("anomaly" in options)
    print(flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
