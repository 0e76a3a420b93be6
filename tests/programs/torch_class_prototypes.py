"""Classifier that keeps a moving average of each class's features for later retrieval."""
import torch
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 8), nn.Linear(8, 3)
        self.register_buffer("prototypes", torch.zeros(3, 8))

    def forward(self, x, labels):
        features = self.body(x).tanh()
        for c in range(3):
            centre = features.detach()[labels == c].mean(0)
            self.prototypes.data[c].mul_(0.9).add_(centre, alpha=0.1)
        return self.head(features)


model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.2)
for counts in [[4, 4, 4], [6, 3, 3], [5, 6, 1], [2, 8, 2], [7, 5, 0], [3, 4, 5], [4, 6, 2]]:
    labels = torch.arange(3).repeat_interleave(torch.tensor(counts))
    x = torch.randn(12, 6) + 2 * nn.functional.one_hot(labels, 6)
    loss = nn.functional.cross_entropy(model(x, labels), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
