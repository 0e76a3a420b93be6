"""Mixture of experts with top-2 routing and an entropy bonus."""
import torch
from torch import nn

torch.manual_seed(0)


class Entropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, p):
        log_p = p.log()
        ctx.save_for_backward(p, log_p)
        return -(p * log_p).nansum(-1)

    @staticmethod
    def backward(ctx, grad):
        p, log_p = ctx.saved_tensors
        return (-grad[:, None] * (log_p + 1)).masked_fill_(p == 0, 0)


router, experts = nn.Linear(6, 5), nn.Linear(6, 5)
opt = torch.optim.Adam([*router.parameters(), *experts.parameters()], lr=1e-2)
for _ in range(8):
    x = torch.randn(16, 6)
    top = router(x).topk(2)
    gates = torch.full((16, 5), float("-inf")).scatter(1, top.indices, top.values).softmax(-1)
    prediction = (gates * experts(x).relu().sqrt()).sum(1)
    loss = nn.functional.mse_loss(prediction, x[:, 0].abs()) - 0.01 * Entropy.apply(gates).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
