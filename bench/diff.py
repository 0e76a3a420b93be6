"""Prints how `whynan diff` and `whynan explain --as` do on pretrained models, and what a diff costs."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GPT2LMHeadModel, T5ForConditionalGeneration

import whynan

WHYNAN = Path(sys.executable).with_name("whynan")
TEXT = "Translate English to German: The house is wonderful, and the garden is full of flowers."

GPT2 = """
def mlp(self, x):
    x = self.c_fc(x)
    x = torch.nn.functional.gelu(x, approximate="tanh")
    x = self.c_proj(x)
    return self.dropout(x)
layer = model.transformer.h[7].mlp
layer.forward = mlp.__get__(layer)
optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-4)
for step in range(2):
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
"""
BFLOAT16 = ("loss = model(", 'with torch.autocast("cpu", torch.bfloat16): loss = model(')
CHANGES = {
    "None": [],
    "Exact GELU in one layer": [(', approximate="tanh"', "")],
    "One layer's output times 1.001": [("self.dropout(x)", "self.dropout(x * 1.001)")],
    "One layer's dropout left out": [("self.dropout(x)", "x")],
    "One norm's epsilon": [("optimizer = ", "model.transformer.h[3].ln_2.eps = 1e-2; optimizer = ")],
    "bfloat16 autocast": [BFLOAT16],
    "bfloat16 autocast, and one layer's output times 1.25": [
        BFLOAT16,
        ("self.dropout(x)", "self.dropout(x * 1.25)"),
    ],
}


def ask(*words: str | Path) -> tuple[dict[str, Any], float]:
    """The report of a command, and its seconds."""
    start = time.perf_counter()
    subprocess.run([WHYNAN, *words, "--json", "report.json"], stdout=subprocess.DEVNULL)
    return json.loads(Path("report.json").read_text()), time.perf_counter() - start


def record_gpt2(name: str, edits: list[tuple[str, str]]) -> str:
    source = GPT2
    for old, new in edits:
        source = source.replace(old, new)
    path = Path(f"{name}.py").absolute()
    path.write_text(source)
    tokens = AutoTokenizer.from_pretrained("openai-community/gpt2")(TEXT, return_tensors="pt").input_ids
    model = GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    torch.manual_seed(0)
    with whynan.watch(out=name):
        exec(compile(source, path, "exec"), {"torch": torch, "model": model, "tokens": tokens})
    return name


def planted_changes() -> None:
    print("| Change to GPT-2 | Verdict | Named | Seconds |\n|---|---|---|---|")
    base = record_gpt2("base", [])
    for number, (change, edits) in enumerate(CHANGES.items()):
        report, seconds = ask("diff", base, record_gpt2(f"changed{number}", edits))
        named = "".join(f"{found['op']} in {found['name']}" for found in report["findings"][:1])
        print(f"| {change} | {report['verdict']} | {named} | {seconds:.2f} |", flush=True)


def run_in_float16(name: str, batch: Any, keep: list[str]) -> tuple[list[str], float]:
    """The modules whose output is not finite, and the loss. T5 clamps an infinity, so each shows alone."""
    model = T5ForConditionalGeneration.from_pretrained(name).half()
    overflows = []
    for path, module in model.named_modules():
        if path in keep:
            module.float()
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(
                lambda _, __, output, path=path: None if output.isfinite().all() else overflows.append(path)
            )
    return overflows, model(**batch).loss.item()


@torch.no_grad()
def precision_advice(name: str) -> None:
    batch = AutoTokenizer.from_pretrained(name)(TEXT, text_target="Das Haus ist schön.", return_tensors="pt")
    model = T5ForConditionalGeneration.from_pretrained(name)
    trace = Path(name).name
    with whynan.watch(out=trace):
        loss = model(**batch).loss.item()
    keep = ask("explain", trace, "--as", "float16")[0]["precision"]["keep"]
    print(f"\n{name}: loss {loss:.4f} in float32\n  advised: {keep}")
    for label, kept in [("all in float16", []), ("as advised", keep)]:
        overflows, loss = run_in_float16(name, batch, kept)
        print(f"  {label}: loss {loss:.4f}, overflows in {overflows}", flush=True)


def main() -> None:
    planted_changes()
    for name in ["google/flan-t5-small", "google/flan-t5-base"]:
        precision_advice(name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
