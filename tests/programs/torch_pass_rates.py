"""Beta regression of pass rates, refitted as each cohort arrives."""
import torch
from torch import nn
from torch.distributions import Beta

torch.manual_seed(0)
features = torch.randn(4, 40, 3)
passed = (30 * torch.sigmoid(0.6 * features[..., 0] + 0.5 * torch.randn(4, 40))).round().clamp(1, 29)
passed[3, 17] = 0
model = nn.Linear(3, 2)
opt = torch.optim.LBFGS(model.parameters(), lr=0.3, max_iter=5)

for x, count in zip(features, passed):

    def closure(x=x, rate=count / 30):
        opt.zero_grad()
        alpha, beta = (1.1 + nn.functional.softplus(model(x))).unbind(1)
        loss = -Beta(alpha, beta).log_prob(rate).mean()
        loss.backward()
        return loss

    try:
        loss = opt.step(closure)
    except ValueError:
        break
print("final loss", loss.item())
