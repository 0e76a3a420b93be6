"""For bench/early_warning.py: 300 steps of a healthy fine-tune, on Python's own help texts."""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

NAME, STEPS, LENGTH = "distilbert/distilgpt2", 300, 16

torch.manual_seed(0)
tokens = AutoTokenizer.from_pretrained(NAME)(" ".join(" ".join(topics.values()).split()[:20000])).input_ids
model = AutoModelForCausalLM.from_pretrained(NAME).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
schedule = get_linear_schedule_with_warmup(optimizer, 30, STEPS)
for start in torch.randint(len(tokens) - LENGTH, (STEPS,)).tolist():
    batch = torch.tensor([tokens[start : start + LENGTH]])
    optimizer.zero_grad()
    model(batch, labels=batch).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
