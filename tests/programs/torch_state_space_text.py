"""Train a small Mamba-2 language model, then decode greedily."""
import torch
from transformers import Mamba2Config, Mamba2ForCausalLM

torch.manual_seed(0)
config = Mamba2Config(
    vocab_size=40, hidden_size=16, num_hidden_layers=1, num_heads=4, head_dim=8, state_size=4, n_groups=1, chunk_size=4
)
model = Mamba2ForCausalLM(config)
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)

for _ in range(3):
    tokens = torch.randint(3, 40, (2, 10))
    loss = model(tokens, labels=tokens, use_cache=False).loss
    opt.zero_grad()
    loss.backward()
    opt.step()
text = model.eval().generate(tokens[:1, :4], min_new_tokens=3, max_new_tokens=4, no_repeat_ngram_size=2)
print("final loss", loss.item(), text.tolist())
