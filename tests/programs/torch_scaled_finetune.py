"""Mixed-precision fine-tune with accumulation, checkpointing and fused AdamW."""
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
stem, head = nn.Linear(10, 16), nn.Linear(16, 3)
block = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU())
params = [*stem.parameters(), *block.parameters(), *head.parameters()]
opt = torch.optim.AdamW(params, lr=1e-2, fused=True)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=2)

for step in range(24):
    for _ in range(2):
        x = torch.randn(8, 10)
        with torch.autocast("cpu", dtype=torch.float16):
            hidden = checkpoint(block, stem(x), use_reentrant=False)
            loss = nn.functional.cross_entropy(head(hidden), x[:, :3].argmax(1))
        scaler.scale(loss / 2).backward()
    scaler.unscale_(opt)
    nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
    scaler.step(opt)
    scaler.update()
    opt.zero_grad()
print("final loss", loss.item(), "scale", scaler.get_scale())
