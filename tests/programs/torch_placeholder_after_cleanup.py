import math

import torch

torch.manual_seed(0)
t = torch.tensor([[0.0, 2], [3, 4]]) / torch.tensor([[0.0, 1], [3, 2]])
t[:, 0].nan_to_num_(0)
t[1, 1] = math.nan
print(t.tolist())
