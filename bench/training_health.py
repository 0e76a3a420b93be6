"""Prints the share of a step that goes into judging the training, for the first steps and for later ones.

It is below the noise between two processes, so the hooks themselves are timed, in one watched run.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from training_steps import WORKS
from whynan._torch.training import Training

import whynan

HOOKS = "_before_backward", "_take_gradients", "_before_step", "_after_step"
FIRST_STEPS = 256  # the later ones are a whole number of such periods
spent = [0.0]


def timed(hook: Callable[..., None]) -> Callable[..., None]:
    def run(*args: Any) -> None:
        start = time.perf_counter()
        hook(*args)
        spent[0] += time.perf_counter() - start

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["gpt2", "mlp"])
    parser.add_argument("--periods", type=int, default=1)
    options = parser.parse_args()
    for name in HOOKS:
        setattr(Training, name, timed(getattr(Training, name)))
    print(f"| Model | Step | Steps 0 to 31 | 32 to {FIRST_STEPS - 1} | Later |\n|---|---|---|---|---|")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder, whynan.watch(out=folder):
            torch.manual_seed(0)
            model, loss = WORKS[name]()
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
            shares = []
            for steps in 32, FIRST_STEPS - 32, FIRST_STEPS * options.periods:
                spent[0], start = 0, time.perf_counter()
                for _ in range(steps):
                    optimizer.zero_grad()
                    loss().backward()
                    optimizer.step()
                seconds = time.perf_counter() - start
                shares.append(f"{spent[0] / (seconds - spent[0]):.2%}")
        print(f"| {name} | {1000 * seconds / steps:.3g} ms | {' | '.join(shares)} |", flush=True)


if __name__ == "__main__":
    main()
