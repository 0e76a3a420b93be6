"""Training that stays finite and goes wrong, in PyTorch."""

import json

import pytest
from harness import TESTS, line_in, reporting, run, sample_of, script, watch

ZOO = TESTS / "zoo" / "training"
LABELS = json.loads((ZOO / "manifest.json").read_text())
ON_ONE_RANK = [label for label in LABELS if "_ddp_" not in label["script"]]

LOOP = """
import copy, torch, torch.nn.functional as F
from torch import nn, optim

torch.manual_seed(0)
torch.set_num_threads(1)
rule = torch.randn(8, 4)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))

def batch(step):
    x = torch.randn(32, 8)
    return x, x @ rule

def error(x, y):
    return F.mse_loss(model(x.to(model[0].weight.dtype)).float(), y)

def update(optimizer, step):
    optimizer.zero_grad()
    error(*batch(step)).backward()
    optimizer.step()

def train(optimizer, steps=120):
    for step in range(steps):
        update(optimizer, step)
"""

BAD_ROW = """
def batch(step):
    x = torch.randn(32, 8)
    y = x @ rule
    y[3] *= 3000 if step == 60 else 1
    return x, y
"""

KAHAN = """
class Kahan(optim.AdamW):
    def __init__(self, weights, lr):
        super().__init__(weights, lr=lr)
        self.wide = [w.detach().float() for w in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        for weight, wide in zip(self.param_groups[0]["params"], self.wide):
            weight.copy_(wide.sub_(weight.grad.sign(), alpha=self.defaults["lr"]))
"""

# The fields of the first finding, and a program.
FAULTS = {
    "a bad row": (
        {"cause": "loss-spike", "step": 60, "rows": [3]},
        BAD_ROW + "train(optim.Adam(model.parameters(), 0.02))",
    ),
    "a bad row, under a scaler": (
        {"cause": "loss-spike", "step": 60, "rows": [3]},
        BAD_ROW
        + """
scaler = torch.amp.GradScaler("cpu", growth_interval=10)
def update(optimizer, step):
    optimizer.zero_grad()
    scaler.scale(error(*batch(step))).backward()
    scaler.step(optimizer)
    scaler.update()
train(optim.Adam(model.parameters(), 0.02))
""",
    ),
    "a bad row, in a closure": (
        {"cause": "loss-spike", "step": 60, "rows": [3]},
        BAD_ROW
        + """
def update(optimizer, step):
    optimizer.step(lambda: (optimizer.zero_grad(), error(*batch(step)).backward()))
train(optim.Adam(model.parameters(), 0.02))
""",
    ),
    "a bad sequence, long after the first samples": (
        {"cause": "loss-spike", "step": 400, "rows": [5]},
        """
def batch(step):
    x = torch.randn(8, 6, 8)
    y = x @ rule
    y[5, 2] *= 3000 if step == 400 else 1
    return x, y
train(optim.Adam(model.parameters(), 0.02), 430)
""",
    ),
    "the wrong sign": (
        {"cause": "divergence"},
        """
def update(optimizer, step):
    optimizer.zero_grad()
    error(*batch(step)).backward()
    for weight in model.parameters():
        weight.grad.neg_()
    optimizer.step()
train(optim.Adam(model.parameters(), 0.02))
""",
    ),
    "a rate that is far too high": (
        {"cause": "divergence"},
        "train(optim.Adam(model.parameters(), 10.0, (0.5, 0.9)), 30)",
    ),
    "a rate that grows": (
        {"cause": "divergence"},
        """
optimizer = optim.RMSprop(model.parameters(), 0.01)
for step in range(500):
    optimizer.param_groups[0]["lr"] *= 1.03 if step > 300 else 1
    update(optimizer, step)
""",
    ),
    "a tiny rate in bfloat16": (
        {"cause": "update-rounded-away"},
        "train(optim.AdamW(model.bfloat16().parameters(), 1e-5), 20)",
    ),
    "a detach": (
        {"cause": "never-updated", "name": "0.weight"},
        """
model[1].register_forward_hook(lambda module, given, result: result.detach())
train(optim.SGD(model.parameters(), 0.1), 30)
""",
    ),
    "rounding with no estimator": (
        {"cause": "never-updated", "name": "0.weight"},
        """
model[1].register_forward_hook(lambda module, given, result: result.round())
train(optim.AdamW(model.parameters(), 0.01), 30)
""",
    ),
    "weights that are loaded in the place of the optimizer's": (
        {"cause": "never-updated", "name": "0.weight"},
        """
optimizer = optim.SGD(model.parameters(), 0.1)
model[0].load_state_dict(nn.Linear(8, 16).state_dict(), assign=True)
train(optimizer, 30)
""",
    ),
    "layers that start at zero": (
        {"cause": "never-updated", "name": "0.weight"},
        """
for weight in model.parameters():
    nn.init.zeros_(weight)
train(optim.Adam(model.parameters(), 0.01), 30)
""",
    ),
    "an optimizer of a copy": (
        {"cause": "never-updated"},
        "train(optim.SGD(copy.deepcopy(model).parameters(), 0.1), 30)",
    ),
    "gradients that are cleared too early": (
        {"cause": "never-updated"},
        """
def update(optimizer, step):
    error(*batch(step)).backward()
    optimizer.zero_grad()
    optimizer.step()
train(optim.SGD(model.parameters(), 0.1), 30)
""",
    ),
    "a warm-up that is never stepped": (
        {"cause": "never-updated"},
        """
optimizer = optim.Adam(model.parameters(), 0.1)
optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
train(optimizer, 30)
""",
    ),
}

HEALTHY = {
    "a bad row that is clipped": BAD_ROW
    + """
def update(optimizer, step):
    optimizer.zero_grad()
    error(*batch(step)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
train(optim.Adam(model.parameters(), 0.02))
""",
    "noise that grows": """
def batch(step):
    x = torch.randn(32, 8)
    return x, x @ rule + step / 10 * torch.randn(32, 4)
train(optim.Adam(model.parameters(), 0.01), 200)
""",
    "a harder task at the very end": """
def batch(step):
    x = torch.randn(32, 8)
    return x, x @ rule * (1 if step < 100 else -6)
train(optim.Adam(model.parameters(), 0.01))
""",
    "errors that are carried along": KAHAN + "train(Kahan(model.bfloat16().parameters(), 1e-4))",
    "a layer that is trained later": """
optimizer = optim.SGD(model[2].parameters(), 0.05)
train(optimizer, 40)
optimizer.add_param_group({"params": model[0].parameters()})
train(optimizer, 5)
""",
    "a layer that the program sets itself": """
optimizer = optim.SGD(model[2].parameters(), 0.05)
train(optimizer, 40)
nn.init.orthogonal_(model[0].weight)
train(optimizer, 20)
""",
    "a loaded backbone": """
model[0].load_state_dict(nn.Linear(8, 16).state_dict())
train(optim.SGD(model[2].parameters(), 0.05))
""",
    "an input that is trained": """
x, y = batch(0)
x = nn.Parameter(x)
batch = lambda step: (x, y)
train(optim.Adam([x], 0.05))
""",
    "a group with no rate": """
groups = [{"params": model[0].parameters(), "lr": 0}, {"params": model[2].parameters()}]
train(optim.SGD(groups, 0.05))
""",
    "master weights": """
masters = [weight.detach().clone().requires_grad_() for weight in model.parameters()]
def update(optimizer, step):
    model.zero_grad()
    error(*batch(step)).backward()
    for master, weight in zip(masters, model.parameters()):
        master.grad = weight.grad.float()
    optimizer.step()
    for master, weight in zip(masters, model.parameters()):
        weight.data.copy_(master)
model.bfloat16()
train(optim.Adam(masters, 1e-6), 40)
""",
    "parameters that are swapped": """
train(optim.SGD(model.parameters(), 0.05), 3)
torch.__future__.set_swap_module_params_on_conversion(True)
model.double().float()
""",
}


def assert_as_labelled(report, label):
    if label["healthy"]:
        assert report["verdict"] == "healthy", report
        return
    found = report["findings"][0]
    assert found["cause"] in label["causes"] and found["explanation"] and found["fix"], found
    assert any(name in found["name"] for name in label.get("names", [""])), found
    assert label["step"] in (None, found["step"]) and label.get("rows", []) == found["rows"], found
    assert label["line"] is None or line_in(found, ZOO / label["script"]) in [
        label["line"],
        *label.get("also_lines", []),
    ]


@pytest.mark.parametrize("label", sample_of(ON_ONE_RANK, 12), ids=lambda label: label["script"])
def test_zoo(label):
    path = ZOO / label["script"]
    if label["framework"] == "torch":  # for such small ops, a second thread only costs time
        path = script(f"import runpy; torch.set_num_threads(1); runpy.run_path({str(path)!r})")
    assert_as_labelled(watch(path, framework=label["framework"]), label)


@pytest.mark.parametrize(
    "label", [one for one in LABELS if one not in ON_ONE_RANK], ids=lambda label: label["script"]
)
def test_zoo_on_two_ranks(label):
    assert_as_labelled(run(ZOO / label["script"]).report, label)


def assert_found(report, fields):
    assert report["verdict"] in ("warning", "fault"), report
    assert {key: report["findings"][0][key] for key in fields} == fields, report["findings"]


@pytest.mark.parametrize("name", FAULTS)
def test_faults(name):
    fields, body = FAULTS[name]
    assert_found(watch(script(body, prelude=LOOP)), fields)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name):
    report = watch(script(HEALTHY[name], prelude=LOOP))
    assert report["verdict"] == "healthy", report


@pytest.mark.parametrize("name", ["a bad row", "a tiny rate in bfloat16", "a detach"])
def test_on_a_gpu(name):
    fields, body = FAULTS[name]
    fields = {key: value for key, value in fields.items() if key != "rows"}
    assert_found(watch(script(body, prelude=LOOP), "moved to gpu"), fields)


def test_the_weights_are_those_of_an_unwatched_run():
    path = script(FAULTS["a bad row"][1] + "\nprint(model[0].weight.tolist(), torch.rand(1))", prelude=LOOP)
    assert watch(path)["stdout"] == watch(path, None)["stdout"]


def test_a_spike_is_told_with_its_first_mover_and_its_experiment():
    report = watch(script(FAULTS["a bad row"][1], prelude=LOOP))
    text = reporting("explain", report["trace"]).stdout
    assert "at step 60" in text and "the first values to grow were those of mul" in text
    assert "without row 3, the last layer's gradient falls" in text
