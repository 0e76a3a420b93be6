"""Fill the gaps in weather readings, then train a GRU on them."""
import torch
from torch import nn

torch.manual_seed(0)
readings = torch.randn(6, 20)
readings[:, 1:][torch.rand(6, 19) < 0.2] = float("nan")
present = ~readings.isnan()
centre = readings.nanmedian(1, keepdim=True).values
spread = readings.nanquantile(0.9, 1, keepdim=True) - readings.nanquantile(0.1, 1, keepdim=True)
scaled = (readings - centre) / spread
coldest = scaled.sort(1).values[:, :3].mean(1, keepdim=True)
last_seen = (torch.arange(20) * present).cummax(1).values
filled = scaled.gather(1, last_seen)
gru, head = nn.GRU(1, 6, batch_first=True), nn.Linear(6, 1)
opt = torch.optim.Adam([*gru.parameters(), *head.parameters()], lr=0.02)

for _ in range(4):
    loss = nn.functional.mse_loss(head(gru(filled[..., None])[1][0]), coldest)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
