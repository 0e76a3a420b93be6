"""Lines that lose digits, in runs that never make a NaN. The other runtimes have more in tests/runtimes."""

import json

import pytest
from harness import TESTS, assert_blamed, command, line_in, reporting, run, sample_of, script, watch

import whynan

DIGITS = TESTS / "zoo" / "digits"
LABELS = json.loads((DIGITS / "manifest.json").read_text())
CAUSES = "lost-precision", "cancellation", "underflow", "update-rounded-away"
ANGLES = """
class Rotary(nn.Module):
    def forward(self, x):
        angles = torch.arange(len(x)).to(x)[:, None] * torch.linspace(0.1, 1, 8).to(x)  # born
        return x * angles.cos()

model = nn.Sequential(nn.Linear(8, 8), Rotary(), nn.Linear(8, 4))
x = torch.randn(2000, 8)
"""

# A cause, and a program with one line that ends in `# born`.
FAULTS = {
    "through views and writes in place": (
        "cancellation",
        """
        buffer = torch.zeros(4, 64, dtype=torch.bfloat16)
        row = buffer[1]
        row.copy_(torch.rand(64))
        row[:32].add_(100)  # born
        print((buffer.t()[:32, 1] - 100).tolist())
        """,
    ),
    "numbers from NumPy": (
        "cancellation",
        """
        times = torch.as_tensor(1.7e9 + np.arange(50) * 10.0, dtype=torch.float32)  # born
        print(times.diff().numpy())
        """,
    ),
    "a formula on three lines": (
        "cancellation",
        """
        x = 900 + 0.2 * torch.randn(32, 64)
        mean = x.mean(1)  # born
        square = (x * x).mean(1)
        print(square - mean * mean)
        """,
    ),
    "complex numbers": (
        "lost-precision",
        """
        phases = torch.arange(3000).bfloat16().float() * 0.7  # born
        print(torch.view_as_real(torch.polar(torch.ones(3000), phases) * (1 + 2j))[-20:])
        """,
    ),
    "a running average of weights": (
        "lost-precision",
        """
        model = nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        average = model.weight.detach().bfloat16()
        for step in range(300):
            optimizer.zero_grad()
            (model(torch.randn(16, 8)) - 1).square().mean().backward()
            optimizer.step()
            average.lerp_(model.weight.detach().bfloat16(), 0.001)  # born
        print(average)
        """,
    ),
    "a total of the losses of training": (
        "lost-precision",
        """
        model = nn.Linear(8, 10).bfloat16()
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        total = 0
        for step in range(700):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(torch.randn(8, 8).bfloat16()), torch.randint(10, (8,)))
            loss.backward()
            optimizer.step()
            total = total + loss.detach()  # born
        print(float(total / 700))
        """,
    ),
    "a factor that is used again and again": (
        "lost-precision",
        """
        decay = (0.9985 + 1e-4 * torch.rand(8)).bfloat16()  # born
        state = torch.zeros(8)
        for step in range(1000):
            state = decay * state + torch.rand(8)
        print(state)
        """,
    ),
    "coarse state in the update of fine weights": (
        "lost-precision",
        """
        weight, clock = torch.zeros(4, requires_grad=True), torch.zeros((), dtype=torch.bfloat16)
        for step in range(600):
            (torch.rand(8, 4) @ weight - 50).abs().mean().backward()
            with torch.no_grad():
                clock += 1  # born
                weight -= 1e-5 * clock.float() * weight.grad
                weight.grad = None
        print(weight)
        """,
    ),
    "the quiet part of a loud tensor": (
        "cancellation",
        """
        total = (1e8 * (torch.arange(400) == 5) + torch.rand(400)).cumsum(0)  # born
        print(total.diff()[100::50].tolist())
        """,
    ),
    "least squares": (
        "lost-precision",
        """
        design = np.vander(np.linspace(0, 1, 200), 12).astype(np.float32)
        design, values = torch.from_numpy(design), torch.from_numpy(design.sum(1, keepdims=True))
        print(torch.linalg.lstsq(design, values, driver="gels").solution)  # born
        """,
    ),
    "products that underflow": (
        "underflow",
        """
        small = (1e-4 * torch.randn(64)).half()
        squares = small * small  # born
        print(squares.float().mean().sqrt().item())
        """,
    ),
}

# The program never reads the spoilt value.
WARNINGS = {
    "indices": """
        table = torch.randn(4096, 4)
        places = torch.linspace(0, 4000, 500, dtype=torch.bfloat16)  # born
        rows = table[places.long()]
        """,
    "a mask": """
        ids = torch.arange(1000).bfloat16()  # born
        is_same = ids[:, None] == ids
        """,
    "a threshold in float32": """
        sums = (1e8 * (torch.arange(400) == 0) + torch.rand(400)).cumsum(0)  # born
        is_high = sums.diff() > 0.5
        """,
    "a sum that outlasts the sample": """
        total, one = torch.zeros(3, dtype=torch.bfloat16), torch.ones(3, dtype=torch.bfloat16)
        for step in range(80_000):
            total += one  # born
        """,
}

HEALTHY = {
    "two ways to one result": """
        x, w = torch.randn(64, 64).bfloat16(), torch.randn(64, 64).bfloat16()
        print(((x @ w) @ x - x @ (w @ x)).abs().max().item())
        model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8))
        exact = model(x.float())
        print((model.bfloat16()(x).float() - exact).abs().mean().item())
        """,
    "residuals": """
        a = torch.randn(30, 30)
        a = a @ a.T + torch.eye(30)
        b = v = torch.randn(30)
        print((a @ torch.linalg.solve(a, b) - b).norm().item())
        for step in range(200):
            v = nn.functional.normalize(a @ v, dim=0)
        print((a @ v - (v @ a @ v) * v).norm().item(), (b - b.mean()).mean().item())
        """,
    "means near zero": """
        model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 64, bias=False)).bfloat16()
        for seed in range(12):
            output = model(torch.randn(32, 16).bfloat16())
            exec(compile("print(output.mean().item(), output.sum().item())", f"<{seed}>", "exec"))
        """,
    "stochastic rounding": """
        def rounded(x):
            near = x.bfloat16()
            far = torch.nextafter(near, torch.where(x > near, 1e9, -1e9).bfloat16())
            chance = (x - near.float()) / (far.float() - near.float())
            return torch.where(torch.rand_like(x) < chance, far, near)

        total = torch.ones(64, dtype=torch.bfloat16)
        for step in range(600):
            total = rounded(total.float() + 0.002)
        print(total.float().mean().item())
        """,
    "training that is aware of quantisation": """
        def quantised(w):
            scale = w.detach().abs().max() / 7
            return w + ((w / scale).round() * scale - w).detach()

        first, second = (nn.Parameter(0.3 * torch.randn(16, 16, dtype=torch.bfloat16)) for _ in range(2))
        optimizer = torch.optim.Adam([first, second], 1e-2)
        for step in range(80):
            x = torch.randn(32, 16).bfloat16()
            loss = ((x @ quantised(first)).relu() @ quantised(second) - x).float().square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(loss.item())
        """,
    "a game between two networks": """
        forger, critic = (nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, n)) for n in (2, 1))
        for kind in torch.float32, torch.bfloat16:
            forger, critic = forger.to(kind), critic.to(kind)
            optimizers = [torch.optim.Adam(model.parameters(), 1e-2) for model in (forger, critic)]
            for step in range(100):
                for sign, optimizer in zip((-1, 1), optimizers):
                    with torch.autocast("cpu", torch.bfloat16):
                        points = torch.cat([forger(torch.randn(32, 2)), 2 + torch.randn(32, 2)])
                        scores = critic(points).tanh()
                    loss = sign * (scores[:32].float().mean() - scores[32:].float().mean())
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                print(loss.item())
        """,
    "a model that has converged": """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        x = torch.randn(64, 4)
        for step in range(150):
            with torch.autocast("cpu", torch.bfloat16):
                loss = (model(x) - 30 * x[:, :1]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.autocast("cpu", torch.bfloat16):
            print(nn.functional.mse_loss(model(x), 30 * x[:, :1]).item())
        """,
    "factors that are free to differ": """
        x = torch.randn(6, 3) * 1.1
        singular = x @ x.T
        print(torch.linalg.eigh(singular)[1], torch.linalg.svd(singular).U, torch.linalg.pinv(singular))
        print(torch.linalg.lstsq(singular, torch.randn(6, 1), driver="gelsd").solution)
        """,
    "tests of equality, and edges of bins": """
        x = torch.rand(500)
        for y in x, x.bfloat16():
            print(((y + 3) - 3 == y).any(), (((y * 3) / 3 - y).abs() < 1e-9).any())
        print((torch.arange(500) * 0.1 * 10).floor().sum(), (x * 1e9).long().max())
        """,
    "chaos on one line": """
        x = torch.rand(50)
        for step in range(200):
            x = 3.9 * x * (1 - x)
        print(x)
        """,
    "memory that NumPy rewrites": """
        for size in 10, 200_000:
            array = np.ones(size, np.float32)
            shared = torch.from_numpy(array)
            doubled = shared * 2.1
            array[:] = 5
            print(doubled.mean().item())
            doubled.numpy()[:] = 9
            print(doubled.mean().item())
        """,
}


@pytest.mark.parametrize("label", LABELS, ids=lambda label: label["script"])
def test_labelled_programs(label):
    assert_as_labelled(watch(DIGITS / label["script"], framework=label["framework"]), label)


@pytest.mark.parametrize(
    "label",
    sample_of([label for label in LABELS if label["framework"] == "torch"], 3),
    ids=lambda label: label["script"],
)
def test_labelled_programs_on_a_gpu(label):
    assert_as_labelled(watch(DIGITS / label["script"], "moved to gpu"), label)


def assert_as_labelled(report, label):
    if label["healthy"]:
        assert report["verdict"] == "healthy" and report["shadowed_ops"] > 0, report
        return
    assert report["verdict"] in ("fault", "warning"), report
    found = report["findings"][0]
    assert line_in(found, DIGITS / label["script"]) in (label["line"], *label.get("also_lines", [])), found
    assert found["cause"] in CAUSES
    assert found["error"]["after"] < found["error"]["before"] / 4


@pytest.mark.parametrize("name", FAULTS)
def test_fault(name):
    cause, body = FAULTS[name]
    assert_blamed(watch(path := script(body)), path, cause=cause)


@pytest.mark.parametrize("name", WARNINGS)
def test_warning(name):
    assert_blamed(watch(path := script(WARNINGS[name])), path, "warning")


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name):
    report = watch(script(HEALTHY[name]), level="shadow")
    assert report["verdict"] == "healthy" and report["shadowed_ops"] > 0, report


def test_compiled_code():
    path = script(ANGLES + "print(torch.compile(model.bfloat16(), backend='aot_eager')(x.bfloat16())[-9:])")
    assert_blamed(watch(path), path, cause="lost-precision")


def test_results_and_random_numbers_are_unchanged():
    path = script(
        """
        model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(inplace=True))
        model, lstm = model.bfloat16(), nn.LSTM(6, 3)
        optimizer = torch.optim.Adam([*model.parameters(), *lstm.parameters()], foreach=True)
        for step in range(4):
            loss = lstm(model(torch.randn(8, 2, 8).bfloat16()).float())[0].square().mean()
            loss.backward()
            optimizer.step()
            print(loss.item())
        print([value.tolist() for value in model.state_dict().values()], torch.rand(2).tolist())
        """
    )
    assert watch(path, level="shadow")["stdout"] == watch(path, None)["stdout"]


def test_files_mappings_and_objects_are_left_alone():
    path = script(
        """
        import mmap, os

        np.ones(100, np.float32).tofile("numbers")
        (torch.from_file("numbers", shared=True, size=100) * 1.1).sum().item()
        mapping = mmap.mmap(-1, 1 << 20)
        borrowed = torch.frombuffer(mapping, dtype=torch.float32)
        result = borrowed + 0.1
        mapping.close()
        result.sum().item()

        class Number:
            def __float__(self):
                print("read")
                return 0.1

        torch.tensor([0.0, Number()], dtype=torch.float32)
        print(os.path.getsize("numbers"))
        """
    )
    report = watch(path)
    assert (report["verdict"], report["stdout"]) == ("healthy", watch(path, None)["stdout"])


def test_a_model_that_is_deleted_is_freed_before_the_next_is_made():
    path = script(
        """
        from torch.multiprocessing.reductions import StorageWeakRef

        weight = torch.rand(4096, 4096)
        memory = StorageWeakRef(weight.untyped_storage())
        result = torch.rand(4096) @ weight
        del weight
        torch.empty(1)
        print(memory.expired())
        """
    )
    assert watch(path)["stdout"] == "True\n"


def test_reading_a_large_tensor_by_elements_ends_the_sample():
    """Its shadow is too large to cache, so each read would compute it again."""
    report = watch(
        script("y = torch.rand(1 << 21) * 1.1\nfor i in range(20_000): y[i].item()\n(y * 3).sum().item()")
    )
    assert report["verdict"] == "healthy" and report["shadowed_ops"] > 0


def test_memory_stays_within_the_budget_and_the_first_part_is_still_checked():
    path = script(
        ANGLES
        + """
import resource
hidden = model.bfloat16()(x.bfloat16()).detach()
for _ in range(10):
    (torch.rand(1 << 22).bfloat16() * 2).sum().item()
hidden = model(x.bfloat16()).detach()
print((hidden.flatten() * torch.rand(8000, 1).bfloat16()).sum().item())
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    )
    report, unwatched = watch(path), watch(path, None)
    assert_blamed(report, path, "warning")
    watched_kib, plain_kib = (int(one["stdout"].split()[-1]) for one in (report, unwatched))
    assert watched_kib - plain_kib < 100 * 1024


def test_the_default_level_rests_between_samples_and_the_level_shadow_does_not():
    path = script(
        """
        x = torch.randn(512, 512).bfloat16()
        with torch.no_grad():
            for step in range(140):
                y = x
                for layer in range(16):
                    y = -y
                y.max().item()
        """
    )
    sampled, whole = watch(path), watch(path, level="shadow")
    assert 17 < sampled["shadowed_ops"] < whole["shadowed_ops"] / 2
    assert whole["shadowed_ops"] >= 140 * 17
    assert watch(path, level="sentinel")["shadowed_ops"] is None


def test_every_output_has_the_figures():
    path = script(ANGLES + "print(model.bfloat16()(x.bfloat16())[-9:])")
    outcome = run("--out", "trace", path)
    finding = outcome.report["findings"][0]
    assert outcome.status == 1 and finding["name"] == "1"
    assert f"checked  {finding['error']['experiment']}" in outcome.stderr
    assert "whose spacing there is 8; cos at program.py:6 amplifies that" in outcome.stderr
    errors = {module["name"]: module["error"] for module in outcome.report["module_errors"]}
    assert errors["0"] < 0.01 and errors["1"] > 0.3 and errors["2"] > 0.3
    assert {module.name: module.error for module in whynan.load("trace").module_errors()} == errors

    import pyarrow.parquet

    assert command("export", "--to", "parquet", "-o", "tables", "trace").status == 0
    table = pyarrow.parquet.read_table("tables/module_errors").to_pydict()
    assert dict(zip(table["module"], table["error"], strict=True)) == errors
    assert pyarrow.parquet.read_table("tables/findings")["error_before"].to_pylist() == [
        finding["error"]["before"]
    ]


def test_advice_keeps_the_fewest_modules_wide():
    path = script(ANGLES + "print(model(x)[-9:])")
    outcome = run("--out", "trace", "--as", "bfloat16", path)
    advice = outcome.report["precision"]
    ranking = advice["ranking"]
    assert outcome.report["verdict"] == "healthy" and advice["keep"] == ["1"]
    assert ranking["modules"][0]["name"] == "1" and ranking["modules"][1]["error"] < 0.02
    assert ranking["error"] > 0.3 and ranking["error_after"] < 0.02
    assert "with 1 module kept wide" in outcome.stderr
    assert reporting("explain", "trace", "--as", "bfloat16").report["precision"] == advice

    # A small model is ranked for every type with no asking. Only layers take float8.
    modules = reporting("explain", "trace", "--as", "float8_e4m3fn").report["precision"]["ranking"]["modules"]
    assert {module["name"] for module in modules} == {"0", "2"}
    assert all(0.005 < module["error"] < 0.1 for module in modules)


def test_converting_weights_does_not_use_up_the_first_sample():
    loading = """
for _ in range(200):
    weight = torch.ones(1 << 20, dtype=torch.float64).numpy()
    assert torch.equal(torch.from_numpy(weight).float(), torch.from_numpy(weight).float())
"""
    path = script(loading + ANGLES + "print(model.bfloat16()(x.bfloat16())[-9:])")
    assert_blamed(watch(path), path, cause="lost-precision")
