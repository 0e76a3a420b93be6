"""Merge a low-rank adapter into a small vision transformer and classify a batch."""
import json
import struct
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from timm.models.vision_transformer import VisionTransformer

torch.manual_seed(0)
HEADER = json.dumps({
    "down": {"dtype": "BF16", "shape": [1, 8], "data_offsets": [0, 16]},
    "up": {"dtype": "BF16", "shape": [8, 1], "data_offsets": [16, 32]},
}).ljust(160).encode()
WORDS = bytes.fromhex("cd3d 4cbe 233d 9a3e f5bd 0a3e 8fbd 383e 753d 1fbe c07f 613e a4bc e13d 2ebe 993d")

model = VisionTransformer(img_size=16, patch_size=4, num_classes=10, embed_dim=8, depth=2, num_heads=2).eval()
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "adapter.safetensors")
    path.write_bytes(struct.pack("<Q", len(HEADER)) + HEADER + WORDS)
    adapter = load_file(path)
    delta = adapter["up"].float() @ adapter["down"].float()

with torch.no_grad():
    model.blocks[1].attn.proj.weight.add_(delta, alpha=0.5)
    classes = model(torch.randn(2, 3, 16, 16)).topk(3).indices
print("final output", classes.tolist())
