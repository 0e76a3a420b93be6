"""Rank documents by the mean-pooled states of a small BERT."""
import torch
from transformers import BertConfig, BertModel

torch.manual_seed(0)
config = BertConfig(vocab_size=60, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
model = BertModel(config).eval()


@torch.no_grad()
def embed(lengths):
    mask = torch.arange(8) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(1, 60, mask.shape) * mask
    states = model(tokens, attention_mask=mask.long()).last_hidden_state
    pooled = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return torch.nn.functional.normalize(pooled, dim=-1)


documents, queries = embed([8, 5, 0, 7, 3]), embed([4, 6])
print("best", (queries @ documents.T).topk(2).indices.tolist())
