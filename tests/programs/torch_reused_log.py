import math

import torch

torch.manual_seed(0)
log = torch.zeros(2, 4)
log[0] = torch.zeros(4) / torch.tensor([0.0, 1, 1, 1])
print(log[0].nanmean().item())
log[0] = math.nan
log[0, 0] = 1
print(log.tolist())
