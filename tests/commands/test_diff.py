"""`whynan diff` on traces and dumps."""

import itertools
import shutil
from pathlib import Path

import pytest
from harness import PRELUDE, REFERENCE, command, reporting, script, watch

ONE_THREAD = "import torch; torch.set_num_threads(1); " + PRELUDE
_numbers = itertools.count()


def record(body, *edits, level="ops", name="program.py"):
    """The trace of `body`, after each (old, new) of `edits`. Each script gets a folder of its own."""
    for old, new in edits:
        assert body.count(old) == 1, old
        body = body.replace(old, new)
    folder = Path(f"run{next(_numbers)}").absolute()
    folder.mkdir()
    watch(script(body, folder / name, ONE_THREAD), out=folder / "trace", level=level)
    return folder / "trace"


def diff(a, b, *flags):
    outcome = reporting("diff", a, b, *flags)
    statuses = {"healthy": 0, "warning": 0, "fault": 1, "unchecked": 2}
    assert outcome.status == statuses[outcome.report["verdict"]], outcome
    return {**outcome.report, "text": outcome.stdout}


def assert_quiet(report):
    assert (report["verdict"], report["findings"]) == ("healthy", []), report["text"]


def assert_names(report, source, **fields):
    assert report["verdict"] == "fault", report["text"]
    finding = report["findings"][0]
    own = next(frame for frame in finding["stack"] if "site-packages" not in frame["file"])
    assert source in own["source"], report["text"]
    assert {name: finding[name] for name in fields} == fields, report["text"]
    return finding


@pytest.fixture(scope="module")
def baseline():
    """Records each unchanged program once."""
    traces = {}

    def trace_of(body, level="ops"):
        if (body, level) not in traces:
            traces[body, level] = record(body, level=level)
        return traces[body, level]

    return trace_of


NET = """
import torch.nn.functional as F
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.qkv = nn.Linear(32, 96)
        self.up = nn.Linear(32, 64)
        self.down = nn.Linear(64, 32)
    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        scores = q @ k.transpose(1, 2) / 4
        future = torch.ones(12, 12, dtype=torch.bool).triu(1)
        scores = scores.masked_fill(future, torch.finfo(scores.dtype).min)
        weights = F.softmax(scores, dim=-1)
        x = x + weights @ v
        h = self.up(x)
        h = torch.relu(h)
        h = F.dropout(h, 0.1)
        h = self.down(h)
        return x + h
model = nn.Sequential(Block(), Block(), nn.Linear(32, 5))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
data = np.random.default_rng(0).normal(size=(9, 8, 12, 32)).astype("float32")
for step in range(4):
    x = torch.from_numpy(data[step])
    y = torch.randint(5, (96,))
    optimizer.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits.flatten(0, 1).float(), y)
    loss.backward()
    optimizer.step()
"""
AUTOCAST = ("logits = model(x)", 'with torch.autocast("cpu", torch.bfloat16): logits = model(x)')
BFLOAT16 = [("Linear(32, 5))", "Linear(32, 5)).to(torch.bfloat16)"), ("model(x)", "model(x.bfloat16())")]
SCALED = ("h = self.down(h)", "h = self.down(h)\n        h = h * 1.1")
GELU = ("torch.relu(h)", "F.gelu(h)")

PLANTED = {
    "activation": (GELU, "F.gelu", {"op": "gelu", "cause": "changed-op", "name": "0", "step": 0}),
    "added line": (SCALED, "* 1.1", {"op": "mul", "cause": "inserted-op", "phase": "forward"}),
    "added factor": (("x + h", "x + h * 1.01"), "* 1.01", {"op": "mul", "cause": "inserted-op"}),
    "added argument": (("dropout(h,", "dropout(h * 1.01,"), "* 1.01", {"op": "mul", "cause": "inserted-op"}),
    "removed line": (("h = torch.relu(h)", "pass"), "torch.relu", {"op": "relu", "cause": "removed-op"}),
    "constant": (("/ 4", "/ 4.01"), "4.01", {"op": "div", "cause": "changed-op"}),
    "axis": (("dim=-1", "dim=1"), "dim=1", {"op": "softmax"}),
    "mask": (("triu(1)", "triu(2)"), "triu(2)", {"op": "triu"}),
    "other operand": (("weights @ v", "weights @ k"), "weights @ k", {"op": "bmm"}),
    "option": (("LayerNorm(32)", "LayerNorm(32, eps=1e-3)"), "self.norm", {"name": "0.norm"}),
    "learning rate": (("lr=1e-3", "lr=2e-3"), "optimizer.step", {"phase": "optimizer", "step": 0}),
    "later step": (("x + h", "x + (h if step < 2 else h.tanh())"), "h.tanh", {"step": 2}),
    "gradient alone": (("x + h", "x.detach() + h"), "", {"phase": "backward", "step": 0}),
    "stale gradients": (("optimizer.zero_grad()", "pass"), "", {"phase": "backward", "step": 1}),
    "seed": (("model = ", "torch.manual_seed(1); model = "), "nn.Linear", {"cause": "different-random-draw"}),
    "data": (("for step", "data[2] *= 2\nfor step"), "self.norm", {"cause": "different-data", "step": 2}),
    "weight": (("for step", "model[1].up.weight.data[3] += 1\nfor step"), "+= 1", {"cause": "inserted-op"}),
    "order": (("    optimizer.zero", "    x = x.flip(1)\n    optimizer.zero"), "flip", {"op": "flip"}),
    "NaN": (("for step", "data[1, 0, 0, 0] = np.nan\nfor step"), "self.norm", {"step": 1}),
}


@pytest.mark.parametrize("change", PLANTED)
def test_names_a_planted_change(baseline, change):
    edit, source, fields = PLANTED[change]
    finding = assert_names(diff(baseline(NET), record(NET, edit)), source, severity="fault", **fields)
    assert "A has float32" in finding["explanation"] and "B has float32" in finding["explanation"]


def test_equal_runs_with_another_name_and_other_line_numbers(baseline):
    report = diff(baseline(NET), record("\n\n" + NET.replace("model", "net"), name="other.py"))
    assert_quiet(report)
    assert "only summaries were compared" in report["summary"] and report["text"].count("\n") == 1
    report = diff(baseline(NET, "full"), record(NET, level="full"))
    assert_quiet(report)
    assert report["summary"].endswith("by content hash")
    assert_quiet(diff(baseline(NET), baseline(NET, "full")))


def test_a_line_that_only_looks_and_a_line_that_does_the_same_are_no_difference(baseline):
    edits = ("h = self.up(x)", "h = self.up(x); h.abs().mean().item()"), ("/ 4", "* 0.25")
    report = diff(baseline(NET, "full"), record(NET, *edits, level="full"))
    assert_quiet(report)
    assert "only in B" in report["summary"]
    assert_names(diff(baseline(NET), record(NET, *edits, SCALED)), "* 1.1")


@pytest.mark.parametrize(("narrow", "level"), [([AUTOCAST], "ops"), (BFLOAT16, "full")])
def test_bfloat16_is_quiet_and_still_shows_a_change(baseline, narrow, level):
    report = diff(baseline(NET, level), record(NET, *narrow, level=level))
    assert_quiet(report)
    assert "bfloat16 rounding" in report["summary"]
    assert_names(diff(baseline(NET, level), record(NET, *narrow, SCALED, level=level)), "* 1.1", step=0)


def test_tolerances_can_be_given(baseline):
    changed = record(NET, ("/ 4", "/ 4.001"))
    assert_names(diff(baseline(NET), changed), "4.001")
    assert_quiet(diff(baseline(NET), changed, "--rtol", "0.5", "--atol", "1e-3"))
    assert command("diff", changed, changed, "--rtol", "-1").status == 2


SQUARE = "x = torch.randn(8, 8)\ny = x.clone()\nz = y * 2\nprint(z.sum())\n"


@pytest.mark.parametrize(
    "edit", [("x.clone()", "x.t().clone()"), ("y * 2", "y[torch.arange(8).roll(1)] * 2")]
)
def test_only_hashes_show_another_order(baseline, edit):
    assert_names(diff(baseline(SQUARE, "full"), record(SQUARE, edit, level="full")), edit[1])
    assert_quiet(diff(baseline(SQUARE), record(SQUARE, edit)))


def test_hashes_show_where_other_data_comes_in():
    body = "data = np.arange(6.0)\nx = torch.from_numpy(data)\nx.exp()\n"
    report = diff(record(body, level="full"), record(body, ("(6.0)", "(6.0)[::-1].copy()"), level="full"))
    assert_names(report, "from_numpy", op="input", phase="input", cause="different-data")


def test_first_weights_that_a_checkpoint_replaces_do_not_count():
    body = f"""
torch.manual_seed(1); torch.save(nn.Linear(8, 8).state_dict(), "{Path("saved.pt").absolute()}")
torch.manual_seed(2); model = nn.Linear(8, 8)
model.load_state_dict(torch.load("saved.pt"))
model(torch.ones(8))
"""
    same = record(body)
    assert_quiet(diff(same, record(body, ("manual_seed(2)", "manual_seed(2); torch.manual_seed(3)"))))
    report = diff(same, record(body, ("manual_seed(1)", "manual_seed(4)")))
    assert report["findings"][0]["cause"] == "different-weights", report["text"]


def test_what_was_not_compared_never_reads_as_equal(baseline):
    longer = diff(baseline(NET), record(NET, ("range(4)", "range(5)")))
    assert (longer["verdict"], longer["findings"][0]["cause"]) == ("warning", "different-length")
    assert diff(baseline(SQUARE), record("torch.arange(3.0).cos()"))["verdict"] == "unchecked"

    cut = shutil.copytree(baseline(NET), "cut")
    segment = next(Path(cut).glob("*.events"))
    segment.write_bytes(segment.read_bytes()[:-100])
    assert diff(baseline(NET), cut)["verdict"] == "unchecked"
    segment.unlink()
    assert diff(baseline(NET), cut)["verdict"] == "unchecked"


RANK = """
import os, whynan
os.environ["RANK"] = "{rank}"
factor = {factor}
with whynan.watch(out="{out}", join=True):
    torch.ones(3) * factor
"""


def test_ranks_are_paired_by_number():
    jobs = {"a": [(0, 2), (1, 3)], "b": [(1, 3), (0, 2)], "c": [(0, 2), (1, 4)], "d": [(0, 2)]}
    for out, ranks in jobs.items():
        for rank, factor in ranks:
            watch(script(RANK.format(rank=rank, factor=factor, out=out)), None)
    assert_quiet(diff("a", "b"))
    assert_names(diff("a", "c"), "factor", rank=1)
    assert diff("a", "d")["verdict"] == "unchecked"


GPT2 = """
from transformers import GPT2Config, GPT2LMHeadModel
config = GPT2Config(n_layer=3, n_embd=32, n_head=4, vocab_size=100, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(2):
    x = torch.randint(100, (4, 16))
    logits = model(x).logits
    nn.functional.cross_entropy(logits.flatten(0, 1).float(), x.roll(1).flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_gpt2(baseline):
    assert_quiet(diff(baseline(GPT2), record(GPT2)))
    assert_quiet(diff(baseline(GPT2), record(GPT2, AUTOCAST)))
    relu = ("optimizer = ", "model.transformer.h[1].mlp.act = nn.ReLU(); optimizer = ")
    assert_names(
        diff(baseline(GPT2), record(GPT2, relu)), "model(x)", op="relu", name="transformer.h.1.mlp.act"
    )


LAYERS = """
class Norm(nn.Module):
    def forward(self, x):
        wide = x.float()
        return (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)
first, norm, rnn = nn.TransformerEncoderLayer(16, 2, 32), Norm(), nn.GRU(16, 16)
model = nn.ModuleList([first, norm, rnn])
optimizer = torch.optim.AdamW(model.parameters())
def logits(x):
    return rnn(norm(x + first(x)))[0][-1]
for step in range(3):
    x, y = torch.randn(4, 4, 16), torch.randint(16, (4,))
    out = logits(x)
    nn.functional.cross_entropy(out.float(), y).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
OTHER_TYPES = {
    "autocast": [("out = ", 'with torch.autocast("cpu", torch.float16): out = ')],
    "bfloat16": [("rnn])", "rnn]).bfloat16()"), ("= logits(x)", "= logits(x.bfloat16())")],
    "float64": [("rnn])", "rnn]).double()"), ("= logits(x)", "= logits(x.double())")],
}


@pytest.mark.parametrize("kind", OTHER_TYPES)
def test_reordered_gradients_and_noise_that_adam_amplifies_are_quiet(baseline, kind):
    assert_quiet(diff(baseline(LAYERS), record(LAYERS, *OTHER_TYPES[kind])))


SMALL_STEPS = """
w = nn.Parameter(torch.ones(4, dtype=torch.float32))
optimizer = torch.optim.SGD([w], lr=9e-4)
for step in range(120):
    loss = (w.float() * w.float()).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
LONG_SUM = """
total, term = torch.zeros(2, 4, dtype=torch.float32)
term += 1
for _ in range(500):
    total = total + term
"""


@pytest.mark.parametrize(("body", "what"), [(SMALL_STEPS, "losses"), (LONG_SUM, "results")])
def test_small_differences_that_add_up_are_not_healthy(body, what):
    report = diff(record(body), record(body, ("torch.float32", "torch.bfloat16")))
    finding = report["findings"][0]
    assert (finding["cause"], finding["harm"]) == ("drifted-apart", f"the {what} end far apart"), report[
        "text"
    ]


def test_dumps():
    for name in ["dump_v1", "dump_v2_FULL_TENSOR"]:
        assert_quiet(diff(REFERENCE / name, REFERENCE / name))
    for name in ["dump_v2_NO_TENSOR", "dump_v2_FULL_HEALTH"]:
        assert diff(REFERENCE / name, REFERENCE / name)["verdict"] == "unchecked"


def test_paths_of_the_wrong_kind(baseline):
    import numpy as np

    np.save("a.npy", np.ones(3))
    np.save("b.npy", np.arange(3.0))
    assert (command("diff", "a.npy", "a.npy").status, command("diff", "a.npy", "b.npy").status) == (0, 1)
    for other, message in [("a.npy", "a.npy holds weights"), ("absent", "absent: no such")]:
        outcome = command("diff", baseline(SQUARE), other)
        assert outcome.status == 2 and message in outcome.stderr
