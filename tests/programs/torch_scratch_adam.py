"""A two-layer network trained by Adam written from the paper."""
import torch

torch.manual_seed(0)
x = torch.randn(64, 5)
y = torch.sin(x[:, :1])
params = [(0.3 * torch.randn(shape)).requires_grad_() for shape in [(5, 16), (16, 1)]]
moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in params]

for t in range(10):
    loss = (torch.tanh(x @ params[0]) @ params[1] - y).square().mean()
    loss.backward()
    for p, (m, v) in zip(params, moments):
        m.mul_(0.9).add_(p.grad, alpha=0.1)
        v.mul_(0.999).addcmul_(p.grad, p.grad, value=0.001)
        m_hat = m / (1 - 0.9**t)
        v_hat = v / (1 - 0.999**t)
        p.data -= 0.01 * m_hat / (v_hat.sqrt() + 1e-8)
        p.grad = None
print("final loss", loss.item())
