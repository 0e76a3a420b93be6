"""A fault's repro.py shows its bad value with torch alone."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import command, labels, reporting, sample_of, script, watch
from safetensors.torch import load_file

LOOP = """
    model = nn.Linear(4, 2)
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        x, y = torch.full((8, 4), step / 8), torch.arange(8) % 2
        hidden = model(x)
        loss = nn.functional.cross_entropy(hidden, y) + {}
        opt.zero_grad(); loss.backward(); opt.step()
"""


def reproducer(report):
    assert report["findings"], report
    return Path(report["findings"][0]["reproducer"])


def replay(path):
    """What the script prints, if it exits with 0."""
    assert path.name == "repro.py", path.read_text()
    outcome = watch(path, None, may_fail=True)
    assert outcome["error"].endswith("SystemExit: 0\n"), path.read_text() + outcome["error"]
    return outcome["stdout"]


def assert_shows_birth(report):
    path = reproducer(report)
    printed = replay(path)
    assert printed.endswith(f" is {report['findings'][0]['birth']['value']}\n"), printed
    return path, printed


def folders(report):
    return list(Path(report["trace"]).glob("repro-*"))


def eager_faults():
    def is_eager_fault(path, label):
        return not label["healthy"] and "torch.compile" not in path.read_text()

    # In newer torch, clamp passes no gradient at its bounds, and that program is healthy.
    one = torch.ones((), requires_grad=True)
    one.clamp(-1, 1).backward()
    cured = ["torch_surface_normals.py"] if one.grad == 0 else []
    return [case for case in labels("zoo") if is_eager_fault(*case.values) and case.id not in cured]


@pytest.mark.parametrize(("path", "label"), sample_of(eager_faults(), 6))
def test_zoo(path, label):
    assert_shows_birth(watch(path, may_fail=True))


def test_script_needs_only_torch_and_fails_without_the_value():
    report = watch(script("torch.tensor([1.0, 0]).log().softmax(0).log().mul(0).argmax()"))
    moved = reproducer(report).parent.rename("moved")
    alone = (
        "import runpy, sys; sys.modules.update(whynan=None, safetensors=None);"
        "runpy.run_path('moved/repro.py', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-I", "-c", alone], capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "element [1] is -inf"), done.stderr
    inputs = moved / "inputs.safetensors"
    inputs.write_bytes(inputs.read_bytes()[:-4] + torch.ones(1).numpy().tobytes())
    assert "the value did not appear" in watch(moved.absolute() / "repro.py", None, may_fail=True)["error"]


@pytest.mark.parametrize("mode", ["native", "python"])
def test_backward_birth_has_its_forward_op_and_its_batch(mode):
    report = watch(script(LOOP.format("(hidden * (x[0, 0] - 0.5)).abs().sqrt().sum()")), mode)
    path, printed = assert_shows_birth(report)
    assert "backward: where self is 0.0, its gradient is inf" in printed
    batch = list(load_file(path.with_name("batch.safetensors")).values())
    assert [tensor.tolist() for tensor in batch] == [[[0.5] * 4] * 8, [0, 1] * 4]
    assert f"repro    {path}" in command("explain", report["trace"]).stdout
    command("report", report["trace"], "-o", "page.html")
    assert str(path) in Path("page.html").read_text().replace("\\/", "/")


def test_a_harmless_birth_that_turns_harmful_is_saved_from_its_harmful_step():
    body = LOOP.format(
        "torch.where(torch.tensor([step == 4, True]), (-x[0, :2] * (1 - 2 * y[:2])).sqrt(), 0).sum()"
    )
    path, _ = assert_shows_birth(watch(script(body)))
    assert load_file(path.with_name("inputs.safetensors"))["self"].tolist() == [-0.5, 0.5]


CALLS = {
    "strided": "torch.arange(-3.0, 21).view(2, 3, 4).permute(2, 0, 1)[::2].sqrt()",
    "broadcast": "torch.zeros(1).expand(2, 3) / torch.arange(3)",
    "in place": "torch.tensor([2.0, -3]).log_()",
    "in place, overflow": "torch.tensor([2, -700]).half().mul_(100)",
    "in place, not elementwise": "torch.full((3,), 3e38).cumsum_(0)",
    "out": "torch.div(torch.zeros(2), torch.zeros(2), out=torch.empty(2))",
    "options": "torch.div(torch.zeros(2), 0, rounding_mode='floor')",
    "cast": "torch.tensor([1, 1e6]).to(torch.float16)",
    "mask": "torch.ones(2, 3).masked_fill(torch.tensor([[False], [True]]), -math.inf).softmax(1)",
    "empty": "torch.zeros(0, 3).mean(0)",
    "second result": "torch.linalg.slogdet(torch.zeros(2, 2))[1]",
    "complex": "(torch.zeros(2, dtype=torch.cdouble).conj() / torch.zeros(2)).abs()",
    "number": "torch.ones(2) * float('n' + 'an')",
    "outside": "torch.from_numpy(np.array([[1, float('n' + 'an')]]).T)",
    "random": "torch.empty(4096, dtype=torch.half).normal_(0, 2e4)",
    "fused": "fused_update()",
}


@pytest.mark.parametrize("mode", ["native", "python"])
def test_kinds_of_call(mode):
    """One process makes them all, each in a block with a verdict of its own."""
    body = f"""
        import whynan
        def fused_update():
            weights = [torch.ones(size) for size in (2, 3, 4)]
            for weight, slope in zip(weights, (1, 0, 1)): weight.grad = weight * slope
            torch.optim.Adam(weights, eps=0, fused=True).step()
            return weights[0]
        for name, call in {CALLS!r}.items():
            with whynan.watch() as run:
                exec(compile(f"({{call}} * 0).argmax()", name, "exec"))
            print(run.to_dict()["findings"][0]["reproducer"])
    """
    paths = watch(script(body), mode)["stdout"].splitlines()
    assert len(set(paths)) == len(CALLS) and all(path.endswith("repro.py") for path in paths), paths
    runner = f"""
        import runpy
        for path in {paths!r}:
            try:
                runpy.run_path(path)
            except SystemExit as end:
                assert end.code == 0, open(path).read()
    """
    assert watch(script(runner), None)["stdout"].count("as a stand-in") == 4
    assert {tuple(t.shape) for t in load_file(Path(paths[-1]).with_name("inputs.safetensors")).values()} == {
        (3,),
        (),
    }


@pytest.mark.parametrize(
    "call",
    ["x.T.log()", "x.masked_fill(x < 1, -math.inf).softmax(0)", "x.sub(1).mul_(1e38) @ torch.ones(3000, 2)"],
)
def test_large_inputs_are_cut_around_the_bad_element(call):
    fill = "x[:, 2900] = 0" if "softmax" in call else "x[2900] = 0"
    path, _ = assert_shows_birth(
        watch(script(f"x = torch.ones(3000, 3000); {fill}; ({call}).sum().mul(0).item()"))
    )
    assert "Only what gives the part" in path.read_text()
    assert 2**20 < path.with_name("inputs.safetensors").stat().st_size < 2**25


def test_inputs_that_cannot_be_cut_get_the_reason():
    report = watch(script("torch.full((3000, 3000), 1e35).sum().mul(0).item()"))
    assert [file.name for file in reproducer(report).parent.iterdir()] == ["README.txt"]
    assert "needs 34.3 MiB of the op's inputs, and at most 32 MiB" in reproducer(report).read_text()
    assert "no script; see" in command("explain", report["trace"]).stdout


def test_a_device_gives_the_first_bad_element():
    assert_shows_birth(
        watch(script(LOOP.format("(hidden * 0 + 3 - step).sqrt().sum().detach()")), "deferred")
    )


SCALED = """
    model = nn.Linear(4, 2)
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
    for step in range(8):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(torch.ones(8, 4) * {}).float().mean()
        torch.zeros(3).log().exp()
        opt.zero_grad(); scaler.scale(loss).backward(); scaler.step(opt); scaler.update()
"""


def test_pardoned_overflows_leave_nothing():
    report = watch(script(SCALED.format(1)))
    assert "the loss scaler skipped the step" in [source["reason"] for source in report["ignored"]]
    assert (report["verdict"], folders(report)) == ("healthy", [])


def test_overflows_that_prove_a_fault_only_later_get_one():
    assert_shows_birth(watch(script(SCALED.format("(1e6 if step > 3 else 1e-3)"))))


def test_a_scan_of_the_project_leaves_them_out():
    report = watch(script("(torch.zeros(2) / 0).tolist()"))
    assert list(Path(report["trace"]).glob("repro-*/inputs.safetensors"))
    torch.save({"weight": torch.ones(2)}, "model.pt")
    assert [tensor["name"] for tensor in reporting("scan", ".").report["tensors"]] == ["weight"]


def test_the_number_is_bounded():
    body = "import whynan\n" + "with whynan.watch(): torch.tensor([-1.0, 1]).log().argmax()\n" * 40
    assert len(folders(watch(script(body)))) == 32


def test_names_and_source_stay_text():
    name = 'coding: utf-7 """\\nraise SystemExit(9)\\r\\x00\\x1b\\u2028'
    body = f"""
        class Log(nn.Module):
            def forward(self, x): return x.log()  # \"\"\" ''' é {{x}} \\
        model = nn.Sequential(); model.add_module({name!r}.encode().decode("unicode_escape"), Log())
        model(-torch.ones(2)).argmax()
    """
    path, _ = assert_shows_birth(watch(script(body)))
    mentions = [line for line in path.read_text().split("\n") if "SystemExit(9)" in line or "é" in line]
    assert len(mentions) == 2 and all(line.startswith("#") and line.isprintable() for line in mentions)
