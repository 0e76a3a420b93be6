"""Fine-tune a small GPT-2 on answers only, two examples to a step."""
import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
config = GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
total = 0.0

for i, prompt_length in enumerate([4, 7, 5, 9, 6, 19, 8, 3]):
    tokens = torch.randint(1, 50, (1, prompt_length + 5))[:, :16]
    labels = tokens.clone()
    labels[:, :prompt_length] = -100
    loss = model(tokens, labels=labels).loss / 2
    loss.backward()
    total += loss.item()
    if i % 2:
        opt.step()
        opt.zero_grad()
print("mean loss", total / 4)
