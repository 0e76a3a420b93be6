import math

import torch

torch.manual_seed(0)
s = torch.tensor([[900.0, 2, -math.inf], [1, 3, -math.inf]]).half()
s.mul_(100)
print(s.softmax(-1).argmax(-1).tolist())
