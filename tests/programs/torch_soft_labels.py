"""Distil sparse teacher distributions into a student."""
import torch
from torch import nn
from torch.distributions import Categorical, kl_divergence

torch.manual_seed(0)
student = nn.Linear(5, 7)
opt = torch.optim.NAdam(student.parameters(), lr=0.02)

for _ in range(5):
    x, scores = torch.randn(12, 5), torch.randn(12, 7)
    teacher = scores.masked_fill(scores < scores.topk(3).values[:, -1:], -torch.inf).softmax(-1)
    log_q = student(x).log_softmax(-1)
    loss = nn.functional.kl_div(log_q, teacher, reduction="batchmean")
    opt.zero_grad()
    loss.backward()
    opt.step()
    with torch.no_grad():
        entropy = -(teacher * teacher.log()).nansum(-1).mean()
        check = kl_divergence(Categorical(logits=teacher.log()), Categorical(logits=log_q)).mean()
print("final loss", loss.item(), "check", check.item(), "teacher entropy", entropy.item())
