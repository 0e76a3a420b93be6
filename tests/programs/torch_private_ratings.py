"""Per-example gradient clipping with torch.func, on batches padded to a fixed size."""
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 12, bias=False), nn.Tanh(), nn.Linear(12, 3, bias=False))
params = {name: p.detach() for name, p in model.named_parameters()}
features = torch.randn(45, 6)


def example_loss(params, x, y):
    error = functional_call(model, params, (x,)) - y
    return error.square().mean().sqrt()


for chunk in features.split(8):
    x = nn.functional.pad(chunk, (0, 0, 0, 8 - len(chunk)))
    grads = vmap(grad(example_loss), in_dims=(None, 0, 0))(params, x, 0.5 * x[:, :3])
    norms = torch.cat([g.flatten(1) for g in grads.values()], dim=1).norm(dim=1)
    factor = (1 / (norms + 1e-6)).clamp(max=1)
    params = {name: p - 0.02 * torch.einsum("b,b...->...", factor, grads[name]) for name, p in params.items()}
print("final loss", example_loss(params, features, 0.5 * features[:, :3]).item())
