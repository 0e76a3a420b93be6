import math

import torch

torch.manual_seed(0)
price = torch.tensor([[1.0, 2, 0, 0, 3], [2, 2, 4, 1, 1]])
ret = price[:, 1:] / price[:, :-1]
for row in ret:
    row.nan_to_num_(0, 0, 0)
ret[1, 3:] = math.nan
order = ret.sort(1).indices
print(ret.gather(1, order[:, :2]).tolist())
