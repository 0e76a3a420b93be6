import math

import torch
from torch import nn

torch.manual_seed(0)
x = torch.tensor([[1.0, math.nan], [-2, 3], [4, 5]])
x.log_()
(x[:, 0] * nn.Parameter(torch.ones(()))).mean().backward()
