"""Library code that makes infinities on purpose stays quiet, and a fault in it is told in the caller's terms.

The programs are model-labelled.
"""

import pytest
from harness import PRELUDE, assert_blamed, script, watch

HEAD = PRELUDE + "import torch.distributions as D, torch.nn.functional as F\n"
TRAINING = """
model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
h, y, last = model(torch.randn(4, 4)), torch.zeros(4, dtype=torch.long), torch.arange(4) == 3
{}
loss.backward()
optimizer.step()
"""
HEALTHY = {
    "sliding windows": """
        from transformers import LongformerConfig, LongformerModel
        config = LongformerConfig(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
                                  num_attention_heads=2, attention_window=4)
        model = LongformerModel(config)
        optimizer = torch.optim.AdamW(model.parameters())
        mask = (torch.arange(16) < torch.tensor([[16], [5]])).long()
        model(torch.randint(3, 9, (2, 16)), attention_mask=mask).last_hidden_state.square().mean().backward()
        optimizer.step()
    """,
    "contrast of a flat image": """
        from torchvision.transforms.functional import adjust_hue, autocontrast
        print(autocontrast(adjust_hue(torch.full((3, 4, 4), 0.5), 0.1)).tolist())
    """,
    "distributions with impossible outcomes": """
        logits = torch.zeros(3, requires_grad=True)
        choice = D.Categorical(logits=logits.masked_fill(torch.arange(3) == 2, -math.inf))
        mixture = D.MixtureSameFamily(choice, D.StudentT(torch.ones(3), logits))
        fit = mixture.log_prob(torch.ones(2)).sum() + choice.entropy()
        certain = D.Bernoulli(torch.tensor([0.0, 1, 0.5]))
        (D.kl_divergence(certain, D.Bernoulli(logits=logits)).sum() - fit).backward()
        print(logits.grad.tolist(), D.Binomial(3, torch.tensor([0.0, 0.5])).entropy().tolist())
    """,
    "a saved table with a pole": """
        class Schedule(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("gains", 1 / torch.arange(4.0))
        torch.save(Schedule().state_dict(), "schedule.pt")
    """,
    "the vanishing tail of a float16 filter": """
        print((1 / (1 + torch.linspace(0, 9, 10).half().pow(8))).tolist())
    """,
}
# The loss, and words that the explanation and the fix have to hold.
ADVICE = [
    ("(h * 0 + 1).acosh().sum()", "is 1 (", "clamp_min(1 + 1e-6)"),
    ("(h * 0).half().sqrt().sum()", "slope of sqrt", "+ 1e-4"),
    ("(h * 0 + 1).bfloat16().acos().sum()", "slope of acos", "1 - 1e-2"),
    ("F.normalize((h * 0).half()).sum()", "an eps below 3e-08", "eps=1e-4"),
    ("(h * 1e-20).det().log()", "underflowed in linalg_det", "slogdet"),
    ("h.masked_fill(last, -math.inf).softmax(1).log().sum()", "was given -inf", "clamp_min"),
    ("h.masked_fill(last, math.nan).nanmean(0).sum()", "every value is NaN", "hold no number"),
    ("torch.linalg.slogdet(h * ~last)[1]", "singular", "identity"),
    ("torch.linalg.matrix_exp(h * h * 900).trace()", "limit", "scale the inputs down"),
    ("torch.linalg.qr(h * ~last).Q[0].sum()", "not independent", "dependent columns"),
    ("F.layer_norm(h * 0, (4,), eps=0.0).sum()", "variance plus eps", "eps above 0"),
    ("F.kl_div(h, -h.abs(), reduction='sum')", "outside the domain", "log_target=True"),
    (
        "F.cross_entropy(h.masked_fill(last, -math.inf), y, label_smoothing=0.1)",
        "every class",
        "no smoothing",
    ),
    ("F.cross_entropy(h.masked_fill(last, -math.inf) / h[0, 0].exp(), y)", "slope of div", "mask after"),
    ("-D.HalfNormal(h.exp(), validate_args=False).log_prob(-h.abs()).sum()", "probability 0", "support"),
    ("-D.Uniform(h, h + 1, validate_args=False).log_prob(h + 2).sum()", "log is infinite", "support"),
]


def training(lines):
    return script(TRAINING.format(lines), prelude=HEAD)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name):
    report = watch(script(HEALTHY[name], prelude=HEAD))
    assert report["verdict"] == "healthy", report
    assert report["ignored"]


@pytest.mark.parametrize(("loss", "why", "fix"), ADVICE, ids=[row[0] for row in ADVICE])
def test_advice_fits_the_call(loss, why, fix):
    path = training(f"loss = {loss}  # born")
    finding = assert_blamed(watch(path), path)
    assert why in finding["explanation"], finding
    assert fix in finding["fix"], finding


@pytest.mark.parametrize("mode", ["native", "python"])
@pytest.mark.parametrize(("target", "op"), [(3, "nll_loss"), (1, "log")])
def test_a_target_picks_between_a_mask_and_a_log_of_zero(mode, target, op):
    path = training(
        f"prior = torch.tensor([0.5, 0, 0.25, 0.25]).log(){'  # born' * (op == 'log')}\n"
        "logits = (h + prior).masked_fill(last, -math.inf)\n"
        f"loss = F.cross_entropy(logits, y + {target}){'  # born' * (op != 'log')}"
    )
    assert_blamed(watch(path, mode), path, op=op)


def test_a_mask_that_overflowed_is_still_a_mask():
    path = training("scores = h.half() - last.half()[:, None] * 1e9\nloss = scores.softmax(1).sum()  # born")
    assert_blamed(watch(path), path, cause="fully-masked-row")


def test_a_pole_and_its_slope_are_one_finding():
    path = training("loss = (h * 0).log().sum()  # born")
    report = watch(path)
    assert_blamed(report, path, phase="forward", harm="the weights became NaN at step 0")
    assert len(report["findings"]) == 1


def test_a_table_is_blamed_once_its_pole_is_read():
    path = training(
        "class Table(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        gains = torch.arange(4.0)\n"
        "        self.register_buffer('gains', 1 / gains)  # born\n"
        "loss = (h * Table().gains).sum()"
    )
    finding = assert_blamed(watch(path), path, cause="division-by-zero")
    assert finding["explanation"].startswith("gains[0] is 0")
