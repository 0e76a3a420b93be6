"""Trends are told of while every value is finite, faults as they happen, and healthy training not at all."""

import re
from pathlib import Path

import pytest
from harness import TESTS, command, script, watch

# The fork server's own stderr is pytest's.
REDIRECT = "import os; os.dup2(os.open('stderr.txt', os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)\n"
TRAINING = """
def train(model, loss_of, steps, optimizer=None, scaler=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=1e-2)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(steps):
        optimizer.zero_grad()
        scaler.scale(loss_of(step)).backward()
        scaler.step(optimizer)
        scaler.update()
half = torch.autocast("cpu", torch.float16)
x = torch.randn(32, 8)
labels = x[:, :4].argmax(1)
mlp = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
entropy = nn.functional.cross_entropy
"""


def told(body, mode="native", **options):
    """The report, and the lines that whynan printed while the program ran."""
    prelude = "import math, runpy, torch; from torch import nn; torch.manual_seed(0)\n" + REDIRECT + TRAINING
    report = watch(script(body, prelude=prelude), mode, **options)
    return report, re.findall(r"^whynan: (?:warning|fault).*", Path("stderr.txt").read_text(), re.M)


def causes(report):
    return [finding["cause"] for finding in report["findings"]]


def regression(factor, dtype, steps=1000):
    """From step 20, the error is multiplied by `factor` at each step."""
    return f"""
    model = nn.Sequential(nn.Linear(8, 8, bias=False, dtype=torch.{dtype}))
    optimizer, eye = torch.optim.SGD(model.parameters()), torch.eye(8, dtype=torch.{dtype})
    for step in range({steps}):
        optimizer.param_groups[0]["lr"] = 0.01 if step < 20 else 32 * (1 + {factor})
        optimizer.zero_grad()
        loss = (model(eye) - eye).square().mean()
        loss.backward()
        optimizer.step()
        if step > 20 and not math.isfinite(earlier):
            break
        earlier = loss.item()
    """


DIVERGING = {
    "float32, fast": regression(8, "float32"),
    "float32, slow": regression(1.1, "float32"),
    "float16, fast": regression(1.3, "float16"),
    "float16, slow": regression(1.02, "float16"),
    "least squares": f"runpy.run_path({str(TESTS / 'zoo/torch_linear_sgd.py')!r})",
    "transformer": f"runpy.run_path({str(TESTS.parent / 'examples/diverging_gpt.py')!r})",
}


@pytest.mark.parametrize(
    ("name", "mode"),
    [*((name, mode) for name in DIVERGING for mode in ("native", "sentinel")), ("least squares", "deferred")],
)
def test_the_warning_comes_ten_steps_before_the_overflow(name, mode):
    report, (warning, fault, *_) = told(DIVERGING[name], mode)
    assert causes(report)[0] == "divergence" and "steady-growth" not in causes(report)
    overflow = report["findings"][0]["step"]
    said, foretold = map(
        int, re.match(r"whynan: warning at step (\d+): .* near step (\d+);", warning).groups()
    )
    # float16 has so little room that the gap between samples costs a few steps.
    assert said <= overflow - (5 if mode == "sentinel" and name in ("float16, fast", "transformer") else 10)
    # The transformer's growth gains speed, which the forecast does not count on.
    assert name == "transformer" or foretold - said == pytest.approx(overflow - said, rel=0.25)
    assert fault.startswith("whynan: fault: ") and f"born in {report['findings'][0]['op']} at " in fault


def test_a_run_that_stops_in_time_keeps_the_warning():
    report, (line,) = told(regression(2, "float32", steps=45), out="trace")
    (finding,) = report["findings"]
    assert (report["verdict"], finding["cause"]) == ("warning", "steady-growth")
    assert 20 <= finding["growth"]["first_step"] <= 21 and finding["explanation"] in line
    stored = command("explain", "trace")
    assert stored.status == 0 and finding["explanation"] in stored.stdout and finding["fix"] in stored.stdout
    assert command("report", "trace", "-o", "page.html").status == 0


def test_a_falling_scale_is_told_of_before_it_collapses():
    report, (warning, fault) = told("""
    def loss_of(step):
        with half:
            return entropy(mlp(x), labels) * (1 if step < 10 else 1e9)
    train(mlp, loss_of, 40, scaler=torch.amp.GradScaler("cpu"))
    """)
    assert causes(report) == ["loss-scale-collapse"]
    assert "the loss scale" in warning and "since step 10" in warning and "kept skipping" in fault


@pytest.mark.parametrize(
    ("weight", "expected"), [(1e-6, ["gradient-underflow"]), (1e-9, ["gradient-underflow"]), (1, [])]
)
def test_gradients_that_flush_in_float16(weight, expected):
    report, lines = told(f"""
    def loss_of(step):
        with half:
            return entropy(mlp(x), labels) * {weight}
    train(mlp, loss_of, 12)
    """)
    assert causes(report) == expected and len(lines) == len(expected)


def test_gradients_that_flush_in_float8():
    report, (line,) = told("""
    def loss_of(step):
        y = mlp(x)
        y.register_hook(lambda gradient: gradient.to(torch.float8_e4m3fn).float())
        return entropy(y, labels) / 10
    train(mlp, loss_of, 12)
    """)
    assert causes(report) == ["gradient-underflow"] and "float8_e4m3fn" in line


HEALTHY = {
    "an annealed temperature": "train(mlp, lambda step: entropy(mlp(x) / 0.8**step, labels), 100)",
    "a warm-up, a counter and a sum": """
    total, count = torch.zeros(()), torch.zeros(())
    optimizer = torch.optim.Adam(mlp.parameters())
    def loss_of(step):
        optimizer.param_groups[0]["lr"] = min(1e-9 * 2**step, 0.05)
        with half:
            loss = entropy(mlp(x), labels)
        total.add_(count.add_(1000) * 1000)
        return loss
    train(mlp, loss_of, 100, optimizer)
    """,
    "a scale that grows and skips": """
    def loss_of(step):
        with half:
            return entropy(mlp(x), labels)
    for fused in (False, True):
        scaler = torch.amp.GradScaler("cpu", init_scale=16, growth_interval=1)
        train(mlp, loss_of, 30, torch.optim.AdamW(mlp.parameters(), fused=fused), scaler)
    """,
    "sparse gradients": """
    model = nn.Sequential(nn.Embedding(1000, 8), nn.Dropout(0.9), mlp)
    def loss_of(step):
        with half:
            each = entropy(model(torch.randint(1000, (32,))), labels, reduction="none")
            return (each * (labels == step % 9)).mean()
    train(model, loss_of, 30)
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_training_is_quiet(name):
    report, lines = told(HEALTHY[name])
    assert (report["verdict"], lines) == ("healthy", [])


def test_a_batch_that_is_skipped_after_its_backward_pass_is_no_fault():
    report, lines = told("""
    optimizer = torch.optim.SGD(mlp.parameters())
    for step in range(6):
        optimizer.zero_grad()
        loss = entropy(mlp(x), labels) * torch.tensor(1.0 if step != 2 else -1.0).sqrt()
        loss.backward()
        if loss.isfinite():
            optimizer.step()
    """)
    assert (report["verdict"], lines) == ("warning", [])


def test_a_fault_is_told_once_before_the_program_goes_on_and_its_text_is_inert():
    _, lines = told("""
    class Root(nn.Module):
        def forward(self, x):
            return x.sqrt()
    model = nn.Sequential()
    model.add_module("a\\x1b[2J", Root())
    for _ in range(3):
        model(-torch.ones(3)).tolist()
    os.write(2, b"whynan: warning, from the program\\n")
    """)
    assert len(lines) == 2 and lines[0].endswith("in module a\\x1b[2J") and "born in sqrt" in lines[0]


@pytest.mark.parametrize("state", ["full", "closed"])
def test_a_stuck_stderr_neither_blocks_nor_kills_the_program(state):
    report, _ = told(f"""
    import fcntl, signal
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    os.dup2(writer, 2)
    if {state == "closed"}:
        os.close(reader)
    torch.tensor([-1.0]).log().tolist()
    """)
    assert report["verdict"] == "fault"
