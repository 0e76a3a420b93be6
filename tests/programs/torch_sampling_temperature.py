import math

import torch

torch.manual_seed(0)
logits = torch.randn(3, 8)
logits[:, 0] = -math.inf
logits.div_(torch.tensor([1.0, 0, 0.7])[:, None])
probs = logits.softmax(-1)
print((probs / torch.empty_like(probs).exponential_()).argmax(-1).tolist())
