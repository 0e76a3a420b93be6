"""torch.compile. Inductor takes seconds for each graph, so what does not depend on it uses aot_eager."""

import os
from pathlib import Path

import pytest
from harness import PRELUDE, TESTS, assert_blamed, gaps, reporting, script, watch

COUNTERS = "from torch._dynamo.utils import counters\n"
LOOKED_ALIKE = "compiled calls that were not replayed, as they looked like earlier ones"
COUNTED = """
calls = []

@torch.library.custom_op("test::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    calls.append(1)
    return x.clone()

counted.register_fake(torch.empty_like)
"""


def program(body, backend="aot_eager", prelude=""):
    compiled = f"import functools; compiled = functools.partial(torch.compile, backend={backend!r})\n"
    return script(body, prelude=PRELUDE + COUNTERS + compiled + prelude)


def assert_quiet(report):
    assert (report["verdict"], report["findings"], report["unwatched"]) == ("healthy", [], []), report


def test_inductor_runs_as_it_would_unwatched_and_shares_its_cache():
    """The first run fills the cache, the second is not watched, and the third finds it warm."""
    path = program(
        f"""
        torch.compiler.config.cache_key_tag = {os.fspath(Path.cwd())!r}

        class Head(nn.Module):
            def forward(self, x, target):
                return (x - target).square().sum(-1).sqrt().mean()  # born

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm, self.drop, self.head = nn.BatchNorm1d(4), nn.Dropout(), Head()

            def forward(self, x, kept):
                return self.head(self.drop(self.norm(x)) * kept, 1 - kept.sum() / len(x))

        model = compiled(Model())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            kept = torch.full((64, 1), 1.0 if step == 2 else 0.5)
            model(torch.randn(64, 4), kept).backward()
            optimizer.step()
            print([value.tolist() for value in model.state_dict().values()], torch.rand(1).item())
        print(dict(counters["stats"]), dict(counters["graph_break"]))
        print(counters["aot_autograd"]["autograd_cache_hit"])
        """,
        "inductor",
    )
    cold, plain, warm = watch(path), watch(path, None), watch(path)
    results = [report["stdout"].splitlines() for report in (cold, plain, warm)]
    assert [lines.pop() for lines in results] == ["0", "1", "1"]
    assert results[0] == results[1] == results[2]
    for report in cold, warm:
        assert_blamed(
            report, path, op="sqrt", phase="backward", step=2, name="head", cause="sqrt-gradient-at-zero"
        )
        assert report["unwatched"] == []


def test_a_fault_of_the_compiled_code_alone_is_called_that():
    path = program("""
        def folding(graph, _):
            for node in graph.graph.nodes:
                node.args = tuple(0.0 if argument == 1e-8 else argument for argument in node.args)
            graph.recompile()
            return lambda *args: graph(*args)

        entropy = torch.compile(lambda p: (p * torch.log(p + 1e-8)).sum(), backend=folding)
        print(entropy(torch.zeros(3)).item())
        """)
    (finding,) = watch(path)["findings"]
    assert finding["cause"] == "compiled-code-only"
    assert "the same inputs are fine op by op" in finding["explanation"]


@pytest.mark.parametrize(
    ("backend", "mode"), [("aot_eager", "native"), ("eager", "native"), ("aot_eager", "python")]
)
def test_graph_breaks_and_dynamic_shapes(backend, mode):
    path = program(
        """
        class Block(nn.Linear):
            def forward(self, x):
                x = super().forward(x)
                torch._dynamo.graph_break()
                return x * torch.log(x.detach().abs() * 0 + (x.shape[0] - 4))  # born

        model = nn.Sequential(nn.Identity(), Block(2, 2))
        model[1].compile(backend=compiled.keywords["backend"], dynamic=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for rows in 7, 6, 4:
            model(torch.randn(rows, 2)).sum().backward()
            optimizer.step()
        print(counters["stats"]["unique_graphs"])
        """,
        backend,
    )
    report = watch(path, mode)
    assert_blamed(report, path, op="log", phase="forward", step=2, name="1")
    assert (report["stdout"], report["unwatched"]) == ("2\n", [])


def test_a_value_from_outside_passes_through_a_region():
    path = program("""
        model = compiled(nn.Linear(3, 1))
        batch = torch.zeros(2, 3) / 0  # born
        model(batch).sum().backward()
        """)
    assert_blamed(watch(path), path, op="div", phase="forward")


def test_a_gradient_from_outside_passes_back_through_a_region():
    path = program("""
        layer = nn.Linear(3, 1)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        predict = compiled(lambda x: (layer(x) * 0).view(-1))
        predict(torch.ones(2, 3)).sqrt().sum().backward()  # born
        optimizer.step()
        """)
    finding = assert_blamed(watch(path), path, op="sqrt", phase="backward")
    assert "weight" in finding["path"][-1]["text"] and "#" not in finding["path"][-1]["text"]


def test_a_saved_tensor_keeps_its_origin_in_the_branch_that_where_leaves_out():
    path = program("""
        weight = torch.tensor([-1.0, 4.0], requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)

        def body(x):
            root = x.sqrt()  # born
            return torch.where(x > 0, root, 0).sum()

        compiled(lambda x: torch.utils.checkpoint.checkpoint(body, x, use_reentrant=False))(weight).backward()
        optimizer.step()
        """)
    assert_blamed(watch(path), path, op="sqrt", phase="backward", cause="where-gradient-trap")


def test_masks_are_quiet_and_replayed_within_the_budget():
    path = program(
        """
        give = compiled(lambda x: counted(x).masked_fill(x > 1, -math.inf))
        take = compiled(lambda x: counted(x).softmax(-1))
        for _ in range(500):
            take(give(torch.arange(4.0))).tolist()
        print(len(calls))
        """,
        prelude=COUNTED,
    )
    report = watch(path)
    assert_quiet(report)
    assert 1000 < int(report["stdout"]) < 1700  # each of the two has a budget


def test_a_late_overflow_beside_a_mask_is_not_taken_for_the_mask():
    path = program(
        """
        @compiled
        def scores(x):
            low = -torch.exp(x)  # born
            return low.masked_fill(x < 1, -math.inf)

        for call in range(500):
            x = torch.tensor([0.0, 2.0, 100.0 if call == 400 else 3.0])
            print(scores(x)[1:].sum().item())
        """
    )
    assert_blamed(watch(path), path, op="exp")


def test_a_large_graph_with_a_norm_is_replayed_only_for_a_huge_input():
    path = program(
        """
        @compiled
        def f(x, table):
            x = counted(x) + table[0]
            for _ in range(100):
                x = x * x.square().mean().rsqrt()  # born
            return x

        table = torch.zeros(1 << 20)
        for scale in 1, 10, 100, 1e20:
            f(torch.full((3,), float(scale)), table)
            print(len(calls))
        """,
        prelude=COUNTED,
    )
    report = watch(path)
    assert_blamed(report, path, cause="absorbed-overflow")
    assert report["stdout"].split() == ["1", "2", "3", "5"]


def test_a_nan_that_decides_an_index_is_found_though_no_output_shows_it():
    path = program("""
        def pick(x):
            scores = x.log()  # born
            return scores.argmax()

        for x in 1.0, -1.0:
            print(compiled(pick)(torch.full((3,), x)).item())
        """)
    assert_blamed(watch(path), path, op="log")


LATE = {
    "index": "(x + 0.5).sqrt().argmax()",
    "threshold": "((x + 0.5).log() > 0).sum()",
    "zero": "(x * 1e25 / (x * 6).pow(64)).sum()",
}


@pytest.mark.parametrize(("harm", "backend"), [("index", "inductor"), *((h, "aot_eager") for h in LATE)])
def test_harm_that_starts_late_on_ordinary_inputs_and_leaves_the_results_finite(harm, backend):
    path = program(
        f"""
        def f(x):
            return {LATE[harm]}  # born

        f = compiled(f)
        for step in range(700):
            result = f(torch.full((4,), -0.7 if step == 699 else -0.4))
            if step % 233 == 0:
                print(result.item())
        """,
        backend,
    )
    assert_blamed(watch(path), path)


@pytest.mark.parametrize(("last", "verdict", "ops"), [(-0.7, "warning", ["sqrt"]), (-0.4, "healthy", [])])
def test_a_custom_op_that_swallows_a_nan_late_is_a_warning_as_in_eager_mode(last, verdict, ops):
    path = program(f"""
        @torch.library.custom_op("test::attend", mutates_args=())
        def attend(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            return (x + mask).softmax(0).nan_to_num()
        attend.register_fake(lambda x, mask: torch.empty_like(x))

        def f(x, mask):
            return attend((x + 0.5).sqrt(), mask) * 2

        f, mask = compiled(f), torch.tensor([0, 0, 0, -math.inf])
        for step in range(300):
            f(torch.full((4,), {last} if step == 299 else -0.4), mask).tolist()
    """)
    report = watch(path)
    assert (report["verdict"], [found["op"] for found in report["findings"]]) == (verdict, ops), report


DERIVATIVE = """
@torch.library.custom_op("test::clean", mutates_args=())
def clean(x: torch.Tensor) -> torch.Tensor:
    return x.nan_to_num()
clean.register_fake(torch.empty_like)

@torch.library.custom_op("test::clean_into", mutates_args=("out",))
def clean_into(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x.nan_to_num())

def into(x):
    clean_into(x, out := torch.empty_like(x))
    return out

@torch.library.custom_op("test::same", mutates_args=())
def same(x: torch.Tensor) -> torch.Tensor:
    return x.clone()
same.register_fake(torch.empty_like)

class Same(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: clean(gradient))

def train(f, steps, last):
    for step in range(steps):
        x = torch.full((4,), last if step == steps - 1 else 1.0, requires_grad=True)
        f(x).backward()
        x.grad.tolist()
"""


@pytest.mark.parametrize(
    ("backend", "formula", "op", "steps"),
    [
        ("aot_eager", "clean", "same", 300),
        ("aot_eager", "into", "same", 300),
        ("inductor", "clean", "same", 300),
        ("aot_eager", "torch.nan_to_num", "same", 2),
        ("aot_eager", "clean", "Same.apply", 2),
    ],
)
def test_a_derivative_that_swallows_an_infinity_is_a_warning_as_in_eager_mode(backend, formula, op, steps):
    body = f"""
        import whynan
        same.register_autograd(lambda ctx, gradient: {formula}(gradient))
        f = lambda x: {op}(x).sqrt().sum()
        for f, last in (f, 0.0), (compiled(f), 1.0), (compiled(f), 0.0):
            with whynan.watch() as run:
                train(f, {steps}, last)
            print(run.verdict, [(found.op, found.phase) for found in run.findings])
        """
    found = "warning [('sqrt', 'backward')]"
    assert watch(program(body, backend, DERIVATIVE))["stdout"].splitlines() == [found, "healthy []", found]


@pytest.mark.parametrize("around", ["torch.vmap", "torch.compiler.allow_in_graph"])
def test_calls_that_can_have_no_probe_and_get_no_spot_check_are_unchecked(around):
    path = program(f"""
        inner = {around}(lambda x: x.exp().argmax())
        pick = compiled(lambda x: inner(x))
        for _ in range(400):
            pick(torch.ones(2, 3)).tolist()
        """)
    report = watch(path)
    assert report["verdict"] == "unchecked"
    assert "TORCH_COMPILE_DISABLE=1" in report["unwatched"][0]["what"]


@pytest.mark.parametrize(
    ("call", "backend"),
    [
        ("nn.functional.normalize(y)", "aot_eager"),
        ("nn.functional.layer_norm(y, (2,))", "aot_eager"),
        ("checkpoint(scale, y, use_reentrant=False)", "inductor"),
    ],
)
def test_a_norm_that_overflows_late_on_ordinary_inputs(call, backend):
    path = program(
        f"""
        from torch.utils.checkpoint import checkpoint
        scale = lambda y: y * y.square().mean().rsqrt()  # born

        @compiled
        def f(x):
            y = x.exp() * torch.tensor([1.0, -1.0])
            return {call}  # born

        for step in range(100):
            x = torch.full((1, 2), 44.3 if step == 99 else 40.0, requires_grad=True)
            f(x).sum().backward()
        """,
        backend,
    )
    assert_blamed(watch(path), path, cause="absorbed-overflow")


def test_a_norm_with_no_probe_is_unchecked_past_its_spot_checks():
    body = """
        f = compiled(torch.vmap(lambda x: x * x.square().mean().rsqrt()))
        for _ in range(400):
            f(torch.ones(1, 2))
        """
    report = watch(program(body))
    assert report["verdict"] == "unchecked" and any("no probe" in what for what in gaps(report)), report


@pytest.mark.parametrize(
    "body",
    [
        # It has no probe, and cannot be replayed.
        "compiled(lambda x: x.log().argmax())(TwoTensor(-torch.ones(2), -torch.ones(2)))",
        # The replay has lost the input, and gives birth to a mask alone.
        """
        def f(x):
            choice = x[:4].sqrt().argmax()
            x.add_(2)
            return choice, x[:2].masked_fill(x[:2] < 0, -math.inf).softmax(0)
        compiled(f)(-torch.ones(5 << 20))[0].item()
        """,
    ],
)
def test_harm_that_no_replay_can_repeat_is_unchecked(body):
    report = watch(program(body, prelude="from torch.testing._internal.two_tensor import TwoTensor\n"))
    assert report["verdict"] == "unchecked" and any("repeat exactly" in what for what in gaps(report))


def test_a_late_result_is_judged_though_its_call_was_not_replayed():
    path = program("""
        pick = compiled(lambda x: x.log().argmax())  # born
        for _ in range(700):
            choice = pick(-torch.ones(3))
        print(choice.item())
        """)
    assert_blamed(watch(path), path, op="log")


def test_probes_leave_a_healthy_loop_with_no_gap_and_its_results_as_they_were():
    path = program("""
        @compiled
        def f(x, labels):
            scores = x * x.square().mean(-1, keepdim=True).rsqrt()
            right = (scores.argmax(-1) == labels).sum()
            return scores / scores.norm(), right, x[:0].argsort()

        x = torch.randn(4, 3, requires_grad=True)
        for _ in range(400):
            results = f(x, torch.zeros(4, dtype=torch.int64))
        print([result.tolist() for result in results], dict(counters["stats"]))
        """)
    report = watch(path)
    assert_quiet(report)
    assert report["stdout"] == watch(path, None)["stdout"]


def test_a_nan_that_makes_the_region_raise():
    path = program("""
        @compiled
        def sample(x):
            shares = x / x.sum()  # born
            return torch.multinomial(shares, 1)

        sample(torch.zeros(3))
        """)
    report = watch(path, may_fail=True)
    assert "RuntimeError" in report["error"]
    assert_blamed(report, path, op="div")


@pytest.mark.parametrize("mode", ["native", "python"])
def test_ops_that_hold_graphs_run_with_or_without_a_compiler(mode):
    path = program("""
        choose = lambda x: torch.cond(x.sum() > 0, torch.log, torch.sqrt, (x,))
        print(choose(torch.ones(1)).item(), compiled(choose)(-torch.ones(1)).item())
        """)
    report = watch(path, mode)
    assert report["stdout"] == "0.0 nan\n"
    assert report["findings"][0]["op"] == {"native": "sqrt", "python": "compiled_call"}[mode]


def test_a_checkpoint_around_a_region_adds_no_graph():
    path = program("""
        layer, x = compiled(lambda x: x.tanh()), torch.ones(2, requires_grad=True)
        torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False).sum().backward()
        print(counters["stats"]["unique_graphs"])
        """)
    report = watch(path)
    assert_quiet(report)
    assert report["stdout"] == "1\n"


def test_a_buffer_that_a_region_poisons():
    path = program("""
        class Tracker(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("level", torch.full((2,), 2.0))

            def forward(self, x):
                self.level.copy_((self.level - 1.5).sqrt())  # born
                return x + 1

        tracker = Tracker()
        step = compiled(lambda x: tracker(x))
        for _ in range(2):
            step(torch.ones(2))
            print(tracker.level[0].nan_to_num(-1).item())
        """)
    report = watch(path)
    assert_blamed(report, path, op="sqrt", name="tracker")
    assert [round(float(line), 2) for line in report["stdout"].split()] == [0.71, -1]


@pytest.mark.parametrize(
    "wrap", ["model.compile(backend='aot_eager')", "model.forward = compiled(model.forward)"]
)
def test_a_buffer_of_a_module_that_is_compiled_in_place(wrap):
    path = program(f"""
        def main():
            model = nn.Sequential(nn.Identity(), nn.BatchNorm1d(2))
            {wrap}
            model(torch.tensor([[1e30, 0.0], [-1e30, 1.0]]))  # born
            return model

        kept = main()
        """)
    assert_blamed(watch(path), path, name="1")


@pytest.mark.parametrize(("kind", "op"), [("Adam", "addcdiv"), ("Inlined", "div")])
def test_a_compiled_optimizer_step(kind, op):
    path = program(f"""
        class Inlined(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    weight -= weight.grad / weight.grad.abs()

        Adam = lambda weights, _: torch.optim.Adam(weights, eps=0, betas=(0.0, 0.0))
        weight = torch.ones(3, requires_grad=True)
        optimizer = {kind}([weight], {{}})

        @compiled
        def update():
            optimizer.step()

        for slope in 1, 1, 0:
            optimizer.zero_grad()
            (weight * slope).sum().backward()
            update()
        print(weight.tolist(), dict(counters["stats"]))
        """)
    report = watch(path)
    finding = report["findings"][0]
    assert (finding["op"], finding["phase"], finding["step"]) == (op, "optimizer", 2)
    assert (report["steps"], report["unwatched"]) == (3, [])
    assert report["stdout"] == watch(path, None)["stdout"]


@pytest.mark.parametrize("mode", ["native", "deferred"])
def test_a_whole_step_with_autocast_and_a_scaler_is_quiet(mode):
    path = program("""
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)

        @compiled
        def train(x):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss.item()

        print([train(torch.randn(8, 4)) for _ in range(8)], dict(counters["stats"]))
        assert scaler.get_scale() < 2.0**18
        """)
    report = watch(path, mode)
    assert (report["verdict"], report["steps"]) == ("healthy", 8), report
    assert not gaps(report)
    if mode == "native":
        assert report["stdout"] == watch(path, None)["stdout"]


ON_A_GPU = {
    "forward": ("x.log().sum()", {"op": "log", "phase": "forward"}),
    "backward": ("(x + 1).sqrt().sum()", {"op": "sqrt", "phase": "backward"}),
    "hidden": ("(x * x.detach().log().argmax()).sum()", {"op": "log", "phase": "forward"}),
}


@pytest.mark.parametrize(
    ("case", "backend"), [("backward", "inductor"), *((c, "aot_eager") for c in ON_A_GPU)]
)
def test_on_a_gpu_a_fault_is_traced_to_its_op(case, backend):
    expression, fields = ON_A_GPU[case]
    path = program(
        f"""
        def loss_of(x):
            return {expression}  # born

        weight, loss_of = torch.ones(2, device="cuda", requires_grad=True), compiled(loss_of)
        optimizer = torch.optim.SGD([weight], lr=0)
        for step in range(5):
            loss_of(weight * (-1 if step == 4 else 1)).backward()
            optimizer.step()
        """,
        backend,
    )
    report = watch(path, "gpu")
    finding = assert_blamed(report, path, step=4, evidence="observed", **fields)
    assert finding["reproducer"] and not gaps(report)


def test_calls_that_keep_going_wrong_alike_are_counted_once_the_budget_is_spent():
    path = program("""
        fill = compiled(lambda x: x.nan_to_num())
        for _ in range(400):
            fill(torch.tensor([1.0, math.nan]))
        """)
    report = watch(path)
    # The first call is replayed, 294 at 17 ops each fit the budget, and three more are on the schedule.
    assert (report["verdict"], gaps(report)) == ("healthy", {LOOKED_ALIKE: 400 - 1 - 294 - 3})


RANKS = f"import sys; sys.path.insert(0, {str(TESTS)!r}); from ranks import *\n"


def job(body):
    path = program(body, prelude=RANKS)
    path.write_text(f"{path.read_text()}\nlaunch(work, 2, 'native')\n")
    watch(path, None)
    return path, reporting("explain", "trace").report


def test_ddp_around_a_compiled_model_that_it_cuts_into_buckets():
    path, report = job("""
        class Model(Masked):
            def forward(self, x):
                scale = self.level.sqrt()  # born
                return self.wide(super().forward(x) * scale)

        def work(rank):
            model = Model()
            model.wide = nn.Linear(2, 1 << 17)  # fills a bucket
            model.level = torch.tensor(1.5)

            def loss_of(y, _):
                model.level = model.level - rank
                return y.mean()

            train(compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)), loss_of)
            assert counters["aot_autograd"]["total"] > 1
        """)
    finding = assert_blamed(report, path, op="sqrt", step=2, rank=1)
    assert (finding["spread"]["op"], len(report["findings"]), report["unwatched"]) == ("all_reduce", 1, [])


def test_a_replay_stops_at_a_collective():
    _, report = job("""
        @compiled
        def mean_root(x):
            root = x.sqrt()  # born
            dist.all_reduce(root)
            return root / 2

        def work(rank):
            mean_root(torch.full((2,), -float(rank))).tolist()
            last = torch.ones(2)
            dist.all_reduce(last)
            assert last.tolist() == [2, 2]
        """)
    assert {(finding["op"], finding["rank"]) for finding in report["findings"]} == {
        ("sqrt", 1),
        ("compiled_call", 0),
    }
    assert "collectives inside torch.compile" in gaps(report)
