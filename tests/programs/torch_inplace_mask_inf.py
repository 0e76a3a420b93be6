import math

import torch

torch.manual_seed(0)
speed = torch.tensor([[0.0, 2, 1], [2, 0, 4], [1, 4, 0]])
cost = 1 / speed
cost.masked_fill_(speed == 0, math.inf)
print(cost.tolist(), cost.argmin(1).tolist())
