"""Bayesian linear regression that adds jitter until the Gram matrix is usable."""
import torch

torch.manual_seed(0)
x = torch.randn(30, 5, dtype=torch.float64)
x[:, 3] = 0
y = x[:, :2].sum(1, keepdim=True) + 0.1 * torch.randn(30, 1, dtype=torch.float64)

for jitter in (0.0, 1e-6, 1e-3):
    gram = x.T @ x + jitter * torch.eye(5, dtype=torch.float64)
    volume = torch.linalg.slogdet(gram).logabsdet
    covariance, _ = torch.linalg.inv_ex(gram)
    factor, info = torch.linalg.cholesky_ex(gram)
    if volume > -50 and covariance.isfinite().all() and info == 0:
        break

weights = torch.cholesky_solve(x.T @ y, factor)
print("final loss", (x @ weights - y).square().mean().item(), "jitter", jitter)
