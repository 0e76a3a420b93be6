"""Poisson regression with positive weights, by gradient descent with backtracking."""
import torch

torch.manual_seed(0)
x = torch.rand(60, 3)
counts = torch.poisson(torch.exp(x @ torch.tensor([1.0, 0.2, 1.5])))


def objective(w):
    rate = x @ w
    return (rate.exp() - counts * rate).sum() - 0.1 * w.log().sum()


w = torch.full((3,), 0.5)
for _ in range(8):
    gradient, loss = torch.func.grad_and_value(objective)(w)
    size = 1.0
    while not objective(w - size * gradient) <= loss - 1e-4 * size * gradient.square().sum():
        size /= 2
    w = w - size * gradient
print("final loss", objective(w).item())
