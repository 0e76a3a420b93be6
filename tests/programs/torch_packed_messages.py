"""Send sparse gradients as one flat message of values and indices."""
import torch
from torch import nn

torch.manual_seed(0)
SLOTS = 12
model = nn.Linear(20, 1, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=0.1)


def pack(gradient):
    (kept,) = (gradient.abs() >= gradient.abs().topk(8).values[-1]).nonzero(as_tuple=True)
    indices = nn.functional.pad(kept.int(), (0, SLOTS - len(kept)), value=-1)
    values = nn.functional.pad(gradient[kept], (0, SLOTS - len(kept)))
    return torch.cat([values, indices.view(torch.float32)])


def unpack(message):
    values, indices = message[:SLOTS], message[SLOTS:].view(torch.int32)
    return torch.zeros(20).index_add_(0, indices[indices >= 0], values[indices >= 0])


inbox = torch.zeros(2 * SLOTS)
for _ in range(10):
    x = torch.randn(32, 20)
    loss = nn.functional.mse_loss(model(x), x[:, :1] - x[:, 1:2])
    opt.zero_grad()
    loss.backward()
    inbox.copy_(pack(model.weight.grad[0]))
    model.weight.grad[0] = unpack(inbox)
    opt.step()
print("final loss", loss.item())
