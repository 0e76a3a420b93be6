"""Serve a batch of requests, each with its own temperature, from a tiny GPT-2."""
import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
config = GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config).eval()
tokens = torch.randint(1, 50, (3, 4))
temperature = torch.tensor([0.7, 0.0, 1.0])

with torch.inference_mode():
    for _ in range(4):
        logits = model(tokens).logits[:, -1]
        outside = logits < logits.topk(8).values[:, -1:]
        logits = logits / temperature[:, None]
        probs = logits.masked_fill(outside, float("-inf")).softmax(-1)
        chosen = (probs / torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True)
        tokens = torch.cat([tokens, chosen], dim=1)
print("final output", tokens.tolist())
