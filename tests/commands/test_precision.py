"""`whynan explain --as`: which modules of a run would overflow in a narrower type."""

import json

import pytest
from harness import REFERENCE, reporting, script, watch


def advise(body, dtype="float16", out="trace"):
    printed = watch(script(body), out=out)["stdout"]
    outcome = reporting("explain", out, "--as", dtype)
    assert (outcome.status, outcome.report["verdict"]) == (0, "healthy"), outcome
    return outcome.report["precision"], printed


def fits(advice):
    return {fit["name"]: fit for fit in advice["fits"]}


NET = """
class Norm(nn.Module):
    def forward(self, x):
        wide = x.to(torch.float32)
        variance = wide.pow(2).mean(-1, keepdim=True)
        return (wide * torch.rsqrt(variance)).to(kind)
class NaiveNorm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True))
class Attend(nn.Module):
    def forward(self, x):
        mask = (1 - torch.ones(4, 4, dtype=kind).tril()) * torch.finfo(kind).min
        scores = (x @ x.T + mask) / 2
        return scores.masked_fill(scores > 99, -1e9).softmax(-1) @ x
def linear(gain):
    layer = nn.Linear(4, 4, bias=False)
    layer.weight.data = torch.eye(4) * gain
    return layer
model = nn.ModuleDict(dict(attend=Attend(), up=linear(1000), naive=NaiveNorm(), wide=linear(200),
                           carry=nn.ReLU(), norm=Norm(), head=linear(1))).to(kind)
x = model.up(model.attend(torch.ones(4, 4, dtype=kind)))
model.naive(x)
y = model.head(model.norm(model.carry(model.wide(x))))
"""


@pytest.mark.parametrize("kind", ["float32", "bfloat16"])
def test_masks_wide_ops_and_carriers_are_not_listed(kind):
    advice, _ = advise(f"kind = torch.{kind}" + NET)
    assert advice["keep"] == ["naive", "wide"]
    assert fits(advice)["wide"]["headroom"] == pytest.approx(65504 / 2e5, rel=0.01)
    assert fits(advice)["attend"]["largest"] == 4


def test_each_type_has_its_own_limit():
    assert advise("kind = torch.float32" + NET, "bfloat16")[0]["keep"] == []
    assert "up" in reporting("explain", "trace", "--as", "float8_e4m3fn").report["precision"]["keep"]


def test_gradients_and_ops_outside_modules():
    advice, _ = advise("""
        model = nn.Sequential(nn.Linear(4, 4))
        y = model(torch.ones(4)).sum()
        (torch.ones(2) * 20).exp()
        y.backward(torch.tensor(3e4) * 3)
    """)
    assert advice["keep"] == ["program.py:5", "program.py:6"]
    assert "0" in advice["keep_backward"]


def test_gradients_under_a_loss_scaler_are_left_to_it():
    advice, _ = advise("""
        model = nn.Sequential(nn.Linear(4, 4))
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
        scaler.scale(model(torch.ones(4)).sum()).backward()
        scaler.step(optimizer)
    """)
    assert advice["keep"] == advice["keep_backward"] == []


def test_a_dump_without_magnitudes_gives_no_advice():
    report = reporting("explain", REFERENCE / "dump_v2_CURT_HEALTH", "--as", "float16").report
    assert "precision" not in report
    assert any("no magnitudes" in gap["what"] for gap in report["unwatched"])


# As in flan-t5, some feed-forward layers give more than float16 holds, and the residual stream carries it on.
T5 = """
    from transformers import T5Config, T5ForConditionalGeneration
    config = T5Config(vocab_size=50, d_model=16, d_kv=4, d_ff=32, num_layers=3, num_heads=2,
                      feed_forward_proj="gated-gelu", decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config).eval()
    for block, gain in zip([model.encoder.block[1], *model.decoder.block[::2]], [100, 1, 100]):
        block.layer[-1].DenseReluDense.wi_1.weight.data *= 10 * gain
        block.layer[-1].DenseReluDense.wo.weight.data *= 300
    tokens = torch.randint(50, (2, 9))
    batch = dict(input_ids=tokens, attention_mask=torch.arange(9) < torch.tensor([[9], [6]]), labels=tokens)
"""
# Prints the layers that overflow in float16 (T5 clamps each infinity), with those of KEEP left in float32.
IN_FLOAT16 = """
    import json
    overflows = []
    def note(name):
        def hook(module, inputs, output):
            if not output.isfinite().all():
                overflows.append(name)
        return hook
    model.half()
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(note(name))
        if name in KEEP:
            module.float()
    with torch.no_grad():
        print(json.dumps([overflows, model(**batch).loss.item()]))
"""


def test_the_advice_on_t5_is_what_happens_in_float16():
    advice, loss = advise(T5 + "    print(model(**batch).loss.item())")

    def in_float16(keep):
        return json.loads(watch(script(T5 + IN_FLOAT16.replace("KEEP", repr(keep))), None)["stdout"])

    overflows, _ = in_float16([])
    assert overflows and advice["keep"] == overflows
    overflows, kept_loss = in_float16(advice["keep"])
    assert overflows == [] and kept_loss == pytest.approx(float(loss), rel=0.02)
