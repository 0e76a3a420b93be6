"""Random-walk Metropolis for the mean and variance of a small sample."""
import torch
from torch.distributions import Normal, Uniform

torch.manual_seed(0)
data = 0.8 + 0.4 * torch.randn(12)
prior = Uniform(-1.0, 1.0, validate_args=False)


def log_posterior(theta):
    try:
        likelihood = Normal(theta[0], theta[1].sqrt())
    except ValueError:
        return torch.tensor(float("-inf"))
    return likelihood.log_prob(data).sum() + prior.log_prob(theta[0])


theta, chain = torch.tensor([0.5, 0.3]), []
current = log_posterior(theta)
for _ in range(80):
    proposal = theta + 0.25 * torch.randn(2)
    proposed = log_posterior(proposal)
    if torch.rand(()).log() < proposed - current:
        theta, current = proposal, proposed
    chain.append(theta)
print("final output", torch.stack(chain).mean(0))
