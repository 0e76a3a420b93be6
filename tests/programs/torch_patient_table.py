"""Prepare a table of patients in place and export their risk scores."""
import json

import torch
from torch import nn

torch.manual_seed(0)
table = 1 + 4 * torch.rand(12, 4)
table[8, 2] = -9
age, weight, creatinine, glucose = table.unbind(1)
weight[[1, 8]] = float("nan")
creatinine.log_()
glucose.masked_fill_(glucose > 4, float("nan"))
table.sub_(table.nanmean(0))
for column in (weight, glucose):
    column[column.isnan()] = 0

with torch.no_grad():
    risk = nn.Linear(4, 1)(table).sigmoid().squeeze(1)
print("final output", json.dumps(risk.tolist()))
