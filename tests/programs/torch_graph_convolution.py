"""Node classification with a hand-written graph convolution."""
import torch
from torch import nn

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)


class GraphConv(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.neighbours = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))
        self.root = nn.Parameter(torch.empty(inputs, outputs))
        for p in self.parameters():
            if p.dim() > 1:
                nn.init.xavier_uniform_(p)

    def forward(self, x, adjacency):
        return adjacency @ x @ self.neighbours + x @ self.root + self.bias


x, labels = torch.randn(20, 6), torch.randint(3, (20,))
edges = (torch.rand(20, 20) < 0.1).float()
inverse_degree = edges.sum(1).pow(-1)
inverse_degree[inverse_degree.isinf()] = 0
model = GraphConv(6, 3)
opt = torch.optim.Adam(model.parameters(), lr=0.05)
for _ in range(5):
    loss = nn.functional.cross_entropy(model(x, inverse_degree[:, None] * edges), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
