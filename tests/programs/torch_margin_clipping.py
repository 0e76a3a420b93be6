"""Linear SVM with per-example clipping and noise, updated by hand."""
import torch
from torch.func import grad_and_value, vmap

torch.manual_seed(0)
weight = torch.nn.Parameter(torch.randn(5))


def hinge(w, x, y):
    return (1 - y * (x @ w)).relu()


for _ in range(12):
    x = torch.randn(16, 5)
    grads, losses = vmap(grad_and_value(hinge), in_dims=(None, 0, 0))(weight.detach(), x, x[:, 0].sign())
    factor = (1.0 / grads.norm(dim=1, keepdim=True)).clamp(max=1.0)
    weight.data.add_((factor * grads).mean(0) + 0.01 * torch.randn(5), alpha=-0.8)
print("final loss", losses.mean().item())
