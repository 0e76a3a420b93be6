"""Pretrained models in bfloat16, for bench/rounding.py. Runs as many passes as each input line says."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

Work = tuple[Any, Callable[[], Any]]
TEXT = (
    "The river had been rising for three days, and by the fourth morning the lower fields were under water. "
    "The farmers moved their animals up the hill, carried what grain they could to the church loft, and "
    "waited for the rain to stop. When it did, they found that the bridge had held."
)


def language_model(name: str, first_position: int = 0) -> Work:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    positions = first_position + torch.arange(tokens.shape[1])[None]
    return model, lambda: model(tokens, position_ids=positions, labels=tokens, use_cache=False)


def smollm2(first_position: int = 0) -> Work:
    return language_model("HuggingFaceTB/SmolLM2-135M-Instruct", first_position)


def smollm2_with_bfloat16_angles() -> Work:
    model, run = smollm2(first_position=4000)
    rotary = model.model.rotary_emb

    def forward(x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        angles = position_ids[..., None].to(x.dtype) * rotary.inv_freq.to(x.dtype)
        angles = torch.cat((angles, angles), -1)
        return angles.cos(), angles.sin()

    rotary.forward = forward
    return model, run


def vit() -> Work:
    model = transformers.ViTForImageClassification.from_pretrained(
        "google/vit-base-patch16-224", dtype=torch.bfloat16
    )
    pixels = torch.nn.functional.interpolate(2 * torch.rand(1, 3, 14, 14) - 1, 224, mode="bicubic").bfloat16()
    return model, lambda: model(pixels, labels=torch.tensor([281]))


def whisper() -> Work:
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.bfloat16)
    processor = transformers.WhisperProcessor.from_pretrained(name)
    clock = torch.arange(48_000) / 16_000
    sound = 0.3 * torch.sin(2 * torch.pi * (200 + 80 * clock) * clock) + 0.02 * torch.randn(48_000)
    features = processor(sound.numpy(), sampling_rate=16_000, return_tensors="pt").input_features.bfloat16()
    labels = processor.tokenizer(TEXT[:60], return_tensors="pt").input_ids
    return model, lambda: model(features, labels=labels)


MODELS: dict[str, Callable[[], Work]] = {
    "smollm2": smollm2,
    "distilgpt2": lambda: language_model("distilbert/distilgpt2"),
    "vit": vit,
    "whisper": whisper,
    "smollm2-angles": smollm2_with_bfloat16_angles,
}


def main() -> None:
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    name, job = sys.argv[1:]
    model, run = MODELS[name]()
    trains = job == "training"
    model.train(trains)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    print(flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            with torch.set_grad_enabled(trains):
                output = run()
            if trains:
                output.loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            else:
                output.logits.argmax(-1).tolist()
            output.loss.item()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
