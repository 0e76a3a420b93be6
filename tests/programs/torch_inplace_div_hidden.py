import math

import torch

torch.manual_seed(0)
t = torch.full((2, 4), math.nan)
t[:, :2] = torch.tensor([[1.0, 3], [0, 0]])
t /= t.nansum(1, keepdim=True)
print(t[:, :2].tolist())
