"""Prints the launches and bytes that whynan adds to a step of a tiny Llama under Trainer, between samples.

Run it by `./dev gpu-sim`, which counts both.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections import Counter
from typing import Any, NamedTuple

import simulated_gpu
import torch
import transformers

import whynan

STEPS = 8
FIRST_COUNTED = 4  # the steps before it warm up


class Cost(NamedTuple):
    launches: float
    bytes: float


def cost_of_a_step(is_watched: bool) -> Cost:
    totals: list[Counter[str]] = []

    class Count(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            totals.append(simulated_gpu.counts())

    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(512, (64, 64))]
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder, max_steps=STEPS, bf16=True, save_strategy="no", report_to=[], disable_tqdm=True
        )
        settings._n_gpu = 1
        with whynan.watch(out=f"{folder}/trace") if is_watched else contextlib.nullcontext() as run:
            transformers.Trainer(model, settings, train_dataset=rows, callbacks=[Count()]).train()
        assert run is None or (run.verdict, run.to_dict()["unwatched"]) == ("healthy", []), run
    counts, steps = totals[-1] - totals[FIRST_COUNTED], STEPS - 1 - FIRST_COUNTED
    # The simulator takes the torch ops that whynan runs for the program's.
    return Cost(
        (counts["own_ops"] + counts["launches"]) / steps,
        (counts["own_bytes"] + counts["bytes_scanned"]) / steps,
    )


if __name__ == "__main__":
    os.environ["WHYNAN_NO_SAMPLES"] = "1"
    own, watched = cost_of_a_step(False), cost_of_a_step(True)
    for name, before, after in zip(Cost._fields, own, watched, strict=True):
        added = after - before
        print(f"{name}: the program's {before:,.0f}, whynan's {added:,.0f}, a share of {added / before:.3f}")
