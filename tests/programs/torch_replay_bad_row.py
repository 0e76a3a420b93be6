import torch
from torch import nn

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
buf = torch.empty(16, 4)
net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), 0.1)
for step in range(4):
    obs = torch.randn(4) * (step != 2)
    buf[step] = obs / obs.abs().max()
    loss = net(buf[torch.arange(step + 1)]).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
