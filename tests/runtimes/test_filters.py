"""The filters for steps and modules."""

import json
from pathlib import Path

import pytest
from harness import assert_blamed, gaps, script, watch

TRAINING = """
class Root(nn.Module):
    def forward(self, x):
        return torch.sqrt(x * x + 1 - 100 * (step == BAD_STEP))  # born

class Attention(nn.Module):
    def forward(self, x):
        scores = (x @ x.T).masked_fill(torch.ones(4, 4).triu(1).bool(), -math.inf)
        return scores.softmax(-1) @ x

model = nn.Sequential()
model.add_module("body", nn.Sequential(nn.Linear(3, 3), Attention(), Root()))
model.add_module("head", nn.Linear(3, 1))
optimizer = torch.optim.Adam(model.parameters())
for step in range(8):
    optimizer.zero_grad()
    model(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()
print(all(weight.isfinite().all() for weight in model.parameters()))
"""
UNSEEN = "born-in-unchecked-op"


def training(bad_step=None):
    return script(TRAINING.replace("BAD_STEP", str(bad_step)))


def left_out(report):
    return sum(count for what, count in gaps(report).items() if "the filters left out" in what)


def assert_unseen(report, step):
    assert report["verdict"] == "fault", report
    assert {finding["cause"] for finding in report["findings"]} == {UNSEEN}, json.dumps(report["findings"])
    assert report["findings"][0]["step"] == step


@pytest.mark.parametrize("mode", ["native", "deferred"])
def test_each_op_is_either_checked_or_counted_as_left_out(mode):
    path = training()
    whole = watch(path, mode)
    for options in [{"steps": "2-3,6"}, {"modules": "body"}, {"skip_modules": ["body.1", "head"]}]:
        report = watch(path, mode, **options)
        assert (report["verdict"], report["steps"]) == ("healthy", 8), report
        assert 0 < report["ops"] < whole["ops"]
        assert report["ops"] + left_out(report) == whole["ops"]
        assert len(report["unwatched"]) == 1


@pytest.mark.parametrize(
    "options", [{"steps": "5-"}, {"modules": "body.2"}, {"skip_modules": "head"}], ids=str
)
@pytest.mark.parametrize("mode", ["native", "deferred"])
def test_a_watched_birth_is_followed_through_what_is_left_out(mode, options):
    path = training(5)
    report = watch(path, mode, **options)
    assert_blamed(report, path, op="sqrt", step=5, name="body.2")
    assert len(report["findings"]) == 1


@pytest.mark.parametrize(
    "mode, options",
    [("native", {"steps": "0-3,6-"}), ("deferred", {"steps": "0-3,6-"}), ("python", {"modules": "head"})],
    ids=str,
)
def test_a_birth_that_is_left_out_is_a_fault_of_no_watched_op(mode, options):
    assert_unseen(watch(training(5), mode, **options), 5)


def test_stopping_comes_before_the_update_for_a_gradient_that_nobody_watched():
    path = script("""
        import whynan
        layer = nn.Linear(3, 3)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        try:
            for step in range(8):
                (layer(torch.ones(3)) * (step != 6)).abs().sqrt().sum().backward()
                optimizer.step()
        except whynan.StoppedOnFault:
            print(step, layer.weight.isfinite().all().item())""")
    report = watch(path, steps=0, stop_on_fault=True)
    assert_unseen(report, 6)
    assert report["stdout"] == "6 True\n"


@pytest.mark.parametrize(
    "harm",
    [
        "bad.tolist()",
        "bad[1].item()",
        "bad.argmax()",
        "bad.long()",
        "norm(bad.expand(3, 2).clone())",
        "(layer.bias * bad).sum().backward()",
    ],
)
def test_sinks_are_judged_outside_the_watched_modules(harm):
    path = script(f"""
        import __main__
        layer = nn.Linear(2, 2)
        __main__.kept = norm = nn.BatchNorm1d(2)
        bad = (-layer(torch.ones(2)).detach().abs()).log()
        {harm}""")
    report = watch(path, modules="layer")
    assert (report["verdict"], report["findings"][0]["cause"]) == ("fault", UNSEEN), report


def test_placeholders_and_unwritten_memory_stay_harmless():
    path = script("""
        layer = nn.Linear(2, 2)
        layer.register_buffer("history", torch.full((4,), math.nan))
        layer.history[0] = layer(torch.ones(2)).detach().sum()
        table = torch.from_numpy(np.array([[1, np.nan], [2, 3]]))
        table[[1, 0]].clone().numpy()
        layer.history.tolist()""")
    assert watch(path, modules="layer")["verdict"] == "healthy"


def test_a_loss_scaler_pardons_an_overflow_that_is_left_out():
    path = script("""
        layer = nn.Linear(8, 8)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
        for step in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = layer(torch.randn(4, 8)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        print(scaler.get_scale() < 2**20)""")
    report = watch(path, steps="10-", stop_on_fault=True)
    assert (report["verdict"], report["stdout"]) == ("healthy", "True\n"), report


@pytest.mark.parametrize(
    "options, verdict, note",
    [
        ({"steps": "100-"}, "unchecked", "steps 100-: no op ran in them, and the count ended at 8"),
        ({"modules": "bodi"}, "unchecked", "modules bodi: no such module ran (one that did is body.0)"),
        ({"modules": "head,bodi"}, "healthy", "modules bodi: no such module ran (one that did is body.0)"),
    ],
)
def test_a_filter_that_matches_nothing_is_named(options, verdict, note):
    report = watch(training(), **options)
    assert (report["verdict"], report["steps"]) == (verdict, 8)
    assert note in gaps(report)


def test_an_argument_beats_the_projects_file():
    path = training()
    Path("pyproject.toml").write_text("[tool.whynan]\nsteps = '100-'\nmodules = ['head']")
    assert watch(path)["verdict"] == "unchecked"
    assert list(gaps(watch(path, steps=[1, 2]))) == [
        "ops that the filters left out (steps 1,2, modules head)"
    ]


def test_filters_reach_a_runtime_that_checks_its_own_results():
    path = script(
        """
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 17]> root (float[1] x) => (float[1] y) { y = Sqrt(x) }')
        session = onnxruntime.InferenceSession(model.SerializeToString())
        session.run(None, {"x": numpy.float32([4])})""",
        prelude="import numpy, onnx.parser, onnxruntime\n",
    )
    report = watch(path, framework="onnxruntime", steps="1-")
    assert (report["verdict"], report["ops"], left_out(report)) == ("unchecked", 0, 1), report
    path.write_text(path.read_text().replace("[4]", "[-4]"))
    report = watch(path, framework="onnxruntime", skip_modules="*")
    assert (report["verdict"], report["findings"][0]["op"]) == ("fault", "sqrt"), report


def test_a_librarys_complaint_that_the_program_catches_is_no_fault():
    path = script("""
        layer = nn.Linear(1, 1)
        try:
            torch.distributions.Normal(0.0, (-torch.ones(())).sqrt())
        except ValueError:
            pass
        for _ in range(120):
            layer(torch.ones(1))""")
    assert watch(path, modules="layer")["verdict"] == watch(path)["verdict"] != "fault"


def test_the_sentinel_level_names_the_op_whatever_is_left_out():
    path = training(5)
    assert_blamed(watch(path, level="sentinel", steps="0-1", modules="head"), path, op="sqrt", step=5)


def test_an_infinite_loss_that_nobody_watched_is_no_mask():
    path = script("(nn.Linear(1, 1)(torch.ones(1)) + 1e30).square().sum().backward()")
    assert_unseen(watch(path, modules="Linear"), 0)
