"""Train the box head of a detector on torchvision's box encoding."""
import torch
from torch import nn
from torchvision.models.detection._utils import BoxCoder

torch.manual_seed(0)
corners = torch.rand(5, 8, 2) * 50
boxes = torch.cat([corners, corners + 10 + 20 * torch.rand(5, 8, 2)], -1)
boxes[2, 5, 2] = boxes[2, 5, 0]
anchors = torch.cat([corners - 2, corners + 22], -1)
coder = BoxCoder((1.0, 1.0, 1.0, 1.0))
head = nn.Linear(4, 4)
opt = torch.optim.SGD(head.parameters(), lr=0.01)

for truth, anchor in zip(boxes, anchors):
    targets = coder.encode_single(truth, anchor)
    loss = nn.functional.smooth_l1_loss(head(anchor / 50), targets, beta=1 / 9)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print("loss", loss.item())
