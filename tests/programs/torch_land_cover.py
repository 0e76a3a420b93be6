"""Mean intersection over union of a segmentation model."""
import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Conv2d(3, 4, 1).eval()
classes = 6
confusion = torch.zeros(classes, classes)

with torch.no_grad():
    for _ in range(3):
        truth = torch.randint(4, (2, 8, 8))
        predicted = model(torch.randn(2, 3, 8, 8)).argmax(1)
        confusion += torch.bincount((truth * classes + predicted).flatten(), minlength=classes**2).view(classes, -1)
hits = confusion.diag()
iou = hits / (confusion.sum(0) + confusion.sum(1) - hits)
recall = hits / confusion.sum(1)
print("mean IoU", iou.nanmean().item(), "mean recall", np.nanmean(recall.numpy()))
