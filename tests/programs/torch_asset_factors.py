"""Fit a low-rank model to rolling correlations of returns."""
import torch

torch.manual_seed(0)
returns = 0.01 * torch.randn(5, 6, 30)
returns[2, 4] = 0
factors = torch.randn(6, 2, requires_grad=True)

for window in returns:
    observed = torch.corrcoef(window)
    loss = torch.linalg.matrix_norm(factors @ factors.T - observed)
    (gradient,) = torch.autograd.grad(loss, factors)
    with torch.no_grad():
        factors -= 0.05 * gradient
print("final loss", loss.item())
