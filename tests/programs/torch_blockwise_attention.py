"""Causal attention computed a block of keys at a time, checked against the library's."""
import torch

torch.manual_seed(0)
q, k, v = torch.randn(3, 12, 8)
position = torch.arange(12)
peak = torch.full((12, 1), float("-inf"))
total, out = torch.zeros(12, 1), torch.zeros(12, 8)

for block in reversed(position.split(4)):
    scores = (q @ k[block].T / 8**0.5).masked_fill(block > position[:, None], float("-inf"))
    new_peak = torch.maximum(peak, scores.amax(1, keepdim=True))
    weights = torch.exp(scores - new_peak).nan_to_num(0.0)
    rescale = torch.exp(peak - new_peak).nan_to_num(0.0)
    total = total * rescale + weights.sum(1, keepdim=True)
    out = out * rescale + weights @ v[block]
    peak = new_peak
reference = torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]
print("largest error", (out / total - reference).abs().max().item())
