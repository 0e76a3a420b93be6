import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
y = torch.from_numpy(np.array([1, np.nan, 2, 0, np.nan, 1], "f"))
out = nn.Linear(3, 2)(torch.randn(6, 3))
err = y - out[:, 0].detach()
sigma = (out[:, 1] - out[:, 1].mean()).sqrt()
(err / sigma)[~y.isnan()].square().mean().backward()
