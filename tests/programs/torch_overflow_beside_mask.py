import math

import torch

torch.manual_seed(0)
q = (torch.randn(1, 4, 8) * 150).half()
mask = torch.full((4, 4), -math.inf).triu(1).half()
s = torch.baddbmm(mask, q, q.mT)
print(s.softmax(-1).argmax(-1).tolist())
