"""Mean-teacher training with a debiased moving average of the weights."""
import copy

import torch
from torch import nn

torch.manual_seed(0)
student = nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12), nn.GELU(), nn.Linear(12, 3))
teacher = copy.deepcopy(student).requires_grad_(False)
averages = [torch.zeros_like(p) for p in student.parameters()]
opt = torch.optim.SGD(student.parameters(), lr=0.1)
decay = 0.99

for step in range(4):
    x, y = torch.randn(16, 6), torch.randint(3, (16,))
    logits = student(x)
    loss = nn.functional.cross_entropy(logits, y) + (logits - teacher(x)).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    with torch.no_grad():
        torch._foreach_lerp_(averages, list(student.parameters()), 1 - decay)
        debiased = torch._foreach_div(averages, 1 - decay**step)
        torch._foreach_copy_(list(teacher.parameters()), debiased)
print("final loss", loss.item())
