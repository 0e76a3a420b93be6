"""Train a small timm Swin model and keep an average of its weights."""
import timm
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

torch.manual_seed(0)
model = timm.models.SwinTransformer(
    img_size=16, patch_size=2, window_size=4, embed_dim=8, depths=(2,), num_heads=(2,), num_classes=3
)
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=1)
best = torch.tensor(float("inf"))

for _ in range(3):
    padded = nn.functional.pad(torch.randn(4, 3, 31, 31), (0, 1, 0, 1), value=float("-inf"))
    images = nn.functional.max_pool2d(padded, 2).clamp(-3, float("inf"))
    loss = nn.functional.cross_entropy(model(images), torch.randint(3, (4,)), label_smoothing=0.1)
    opt.zero_grad()
    loss.backward()
    peak = nn.utils.clip_grad_norm_(model.parameters(), float("inf"), norm_type=float("inf"))
    opt.step()
    average.update_parameters(model)
    improvement = best - loss.detach()
    if improvement > 1e-3:
        best = loss.detach()
    schedule.step(loss.item())
print("best loss", best.item(), "largest gradient", peak.item())
