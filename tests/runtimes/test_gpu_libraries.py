"""Models whose ops run in cuDNN, cuBLAS, cuSOLVER and fused attention, which the simulated GPU lacks."""

import pytest
from harness import assert_blamed, gaps, has_real_gpu, script, watch

pytestmark = pytest.mark.skipif(not has_real_gpu(), reason="needs a real GPU")

# `work` returns a model, and a function that runs it on a new batch. The fault is in a step that is not
# sampled, so its origin comes from a replay of those kernels.
LOOP = """
with torch.device("cuda"):
    model, outputs = work()
model.cuda().train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scaler = torch.amp.GradScaler(init_scale=256, enabled=DTYPE == torch.float16)
for step in range(9):
    with torch.autocast("cuda", DTYPE, enabled=DTYPE != torch.float32):
        out = outputs().float()
    loss = (out.square().mean() * (-1 if step == BAD_STEP else 1)).sqrt()  # born
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    print(loss.item(), torch.rand((), device="cuda").item())
"""
PRELUDE = """import torch; from torch import nn; import torch.nn.functional as F; torch.manual_seed(0)
def noise(*shape): return torch.randn(shape, device="cuda")
"""
ATTENTION = """
    def work():
        from torch.nn.attention import SDPBackend, sdpa_kernel
        model = nn.Linear(64, 192)
        def outputs():
            q, k, v = model(noise(2, 3, 37, 64)).chunk(3, -1)
            with sdpa_kernel(SDPBackend.{}):
                return F.scaled_dot_product_attention(q, k, v, dropout_p=0.125, {})
        return model, outputs
"""
MASK = "attn_mask=torch.ones(37, 37, device='cuda').tril().bool()"
LANGUAGE_MODEL = """
    def work():
        import transformers
        sizes = dict(vocab_size=99, hidden_size=64, num_hidden_layers=2, num_attention_heads=2)
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model({!r}, **sizes))
        mask = (torch.arange(21) >= torch.tensor([[0], [5]])).long()
        return model, lambda: model(torch.randint(99, (2, 21), device="cuda"), attention_mask=mask)[0]
"""
MODELS = {
    "flash attention": ("bfloat16", ATTENTION.format("FLASH_ATTENTION", "is_causal=True")),
    "efficient attention": ("float32", ATTENTION.format("EFFICIENT_ATTENTION", MASK)),
    "cudnn attention": ("float16", ATTENTION.format("CUDNN_ATTENTION", MASK)),
    "llama": ("bfloat16", LANGUAGE_MODEL.format("llama")),
    "bert": ("float16", LANGUAGE_MODEL.format("bert")),
    "transformer": (
        "float32",
        """
        def work():
            model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
            padding = torch.arange(13) >= torch.tensor([[13], [4]])
            return model, lambda: model(noise(2, 13, 32), src_key_padding_mask=padding)
        """,
    ),
    "convolutions": (
        "float16",
        """
        def work():
            layers = [nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout2d()]
            layers += [nn.ConvTranspose2d(16, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, groups=8)]
            model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
            return model, lambda: model(noise(4, 8, 20, 20))
        """,
    ),
    "lstm": (
        "float32",
        """
        def work():
            model = nn.LSTM(8, 16, 2, dropout=0.3, bidirectional=True)
            return model, lambda: model(nn.utils.rnn.pack_padded_sequence(noise(9, 3, 8), [9, 5, 2]))[0].data
        """,
    ),
    "cells": (
        "float16",
        """
        def work():
            model = nn.ModuleList([nn.LSTMCell(8, 16), nn.GRUCell(16, 4)])
            return model, lambda: model[1](model[0](noise(3, 8))[0])
        """,
    ),
    "ctc": (
        "float32",
        """
        def work():
            model, targets = nn.Linear(8, 6), torch.randint(1, 6, (3, 4))
            def outputs():
                scores = model(noise(12, 3, 8)).log_softmax(-1)
                on_host = targets.int().flatten().cpu()  # which is how cuDNN's is chosen
                own = F.ctc_loss(scores, targets, [12, 9, 8], [4, 3, 1])
                return own + F.ctc_loss(scores, on_host, [12] * 3, [4] * 3)
            return model, outputs
        """,
    ),
    "linear algebra": (
        "float32",
        """
        def work():
            model = nn.Linear(8, 6)
            def outputs():
                x = model(noise(2, 40, 8))
                gram = x.mT @ x
                parts = torch.linalg.cholesky(gram), torch.linalg.eigvalsh(gram), torch.linalg.svdvals(x)
                parts += torch.linalg.solve(gram, x.mT), torch.linalg.qr(x).R, gram.logdet()
                parts += (torch.fft.rfft(x).abs(),)
                return torch.cat([part.flatten() for part in parts])
            return model, outputs
        """,
    ),
}


def training(case, bad_step):
    dtype, work = MODELS[case]
    path = script(work, prelude=f"{PRELUDE}DTYPE, BAD_STEP = torch.{dtype}, {bad_step}\n")
    path.write_text(path.read_text() + LOOP)
    return path


def assert_runs_as_unwatched(report, path):
    # Some of these kernels add up their gradients in any order.
    got, expected = (
        [float(word) for word in run["stdout"].split()] for run in (report, watch(path, "gpu unwatched"))
    )
    assert got == pytest.approx(expected, rel=1e-3, nan_ok=True)


@pytest.mark.parametrize("case", MODELS)
def test_a_healthy_model_is_healthy(case):
    report = watch(training(case, None), "gpu")
    assert (report["verdict"], gaps(report)) == ("healthy", {}), report


@pytest.mark.parametrize("case", MODELS)
def test_a_replay_finds_the_fault_and_changes_nothing(case):
    path = training(case, 6)
    report = watch(path, "gpu")
    assert_blamed(report, path, op="sqrt", step=6, evidence="observed")
    assert_runs_as_unwatched(report, path)
