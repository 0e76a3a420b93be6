"""all-MiniLM-L6-v2 on 8 texts of 64 tokens. With the argument `checker`, NumPy tests every value."""

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime_loop import serve

if __name__ == "__main__":
    ids = np.random.default_rng(0).integers(1000, 30000, (8, 64))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    serve(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feeds)
