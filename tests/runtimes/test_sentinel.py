"""`--level sentinel`: a replay gives the default level's finding, and leaves no mark on the program."""

from pathlib import Path

import pytest
from harness import (
    PRELUDE,
    TESTS,
    assert_as_labelled,
    assert_blamed,
    gaps,
    labels_for_a_device,
    reporting,
    run,
    sample_of,
    script,
    watch,
)

RESTED = "passes of which --level sentinel checked only the sinks"
# An overflow that turns into a wrong zero never reaches a sink. Only a sampled step can see it.
WRONG_ZEROS = ["torch_half_decoder.py", "torch_stellar_spectra.py"]
TRAINING = """
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))
    opt = torch.optim.AdamW(model.parameters(), lr=0.01)
"""
STATE = """
    print([tensor.numpy().tobytes() for tensor in model.state_dict().values()], torch.rand(3).tolist())
"""


def finding_of(report):
    keys = ["severity", "cause", "op", "phase", "step", "name", "explanation", "fix", "harm", "birth", "path"]
    return {key: report["findings"][0][key] for key in keys}


def assert_as_at_the_default_level(path, mode="sentinel", **fields):
    """With the same output as when unwatched."""
    report = watch(path, mode)
    assert_blamed(report, path, **fields)
    assert gaps(report)[RESTED] > 0
    assert finding_of(report) == finding_of(watch(path))
    assert report["stdout"] == watch(path, None)["stdout"]


@pytest.mark.parametrize(("path", "label"), sample_of(labels_for_a_device(), 16))
def test_programs_with_no_sampled_step(path, label):
    assert_as_labelled(
        watch(path, "sentinel" if path.name in WRONG_ZEROS else "sentinel unsampled"), path, label
    )


def test_a_healthy_run_checks_few_ops_and_says_so():
    path = script(f"""{TRAINING}
    for step in range(60):
        opt.zero_grad()
        model(torch.randn(8, 6)).square().mean().backward()
        opt.step()
    {STATE}""")
    report, default = watch(path, "sentinel"), watch(path)
    assert (report["verdict"], report["steps"]) == ("healthy", 60)
    assert gaps(report)[RESTED] >= 55
    assert report["ops"] < default["ops"] / 10
    assert report["stdout"] == default["stdout"]


def test_a_replay_draws_the_same_random_numbers_and_leaves_buffers_alone():
    path = script(f"""{TRAINING}
    for step in range(12):
        kept = nn.functional.dropout(torch.ones(8, 2), 0.5 * (step == 9)) + torch.rand(8, 2) * (step != 9)
        loss = (model(torch.randn(8, 6)).abs() * kept).sqrt().mean()  # born
        opt.zero_grad()
        loss.backward()
        if step == 9:
            print([tensor.numpy().tobytes() for tensor in model.buffers()], torch.rand(3).tolist())
        opt.step()
    """)
    assert_as_at_the_default_level(path, op="sqrt", phase="backward", step=9)


def test_a_generator_of_the_programs_own():
    path = script(f"""{TRAINING}
    noise = torch.Generator().manual_seed(1)
    for step in range(12):
        scale = (torch.rand(8, 2, generator=noise) - 0.5 * (step == 7)).log()  # born
        opt.zero_grad()
        (model(torch.randn(8, 6)) * scale).mean().backward()
        opt.step()
    print(torch.rand(3, generator=noise).tolist())
    """)
    assert_as_at_the_default_level(path, op="log", step=7)


def test_the_program_is_stopped_before_its_optimizer_uses_the_fault():
    path = script(f"""{TRAINING}
    try:
        for step in range(12):
            opt.zero_grad()
            (model(torch.randn(8, 6)).abs() * (step != 8)).sqrt().mean().backward()  # born
            opt.step()
    finally:
        print(step, all(math.isfinite(weight.sum()) for weight in model.parameters()))
    """)
    report = watch(path, "sentinel", may_fail=True, stop_on_fault=True)
    assert_blamed(report, path, op="sqrt", step=8)
    assert report["stdout"] == "8 True\n"


def test_an_update_by_hand():
    path = script("""
    w = torch.ones(3, requires_grad=True)
    for step in range(12):
        (w * (step != 8)).abs().sqrt().sum().backward()  # born
        with torch.no_grad():
            w -= 0.01 * w.grad
            w.grad = None
    """)
    assert_as_at_the_default_level(path, op="sqrt", step=8)


def test_gradients_that_add_up_over_several_passes():
    path = script(f"""{TRAINING}
    for turn in range(30):
        (model(torch.randn(8, 6)).abs() * (turn != 22)).sqrt().mean().backward()  # born
        if turn % 3 == 2:
            opt.step()
            opt.zero_grad()
    """)
    assert_as_at_the_default_level(path, op="sqrt", step=7)


def test_a_graph_that_outlives_another_models_update():
    path = script("""
    maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    make, judge = (torch.optim.Adam(net.parameters(), lr=0.01) for net in (maker, critic))
    for step in range(12):
        fake = (maker(torch.randn(8, 4)).abs() * (step != 8)).sqrt()  # born
        judge.zero_grad()
        critic(fake.detach()).mean().backward()
        judge.step()
        make.zero_grad()
        critic(fake).mean().neg().backward()
        make.step()
    """)
    assert_as_at_the_default_level(path, op="sqrt", phase="backward")


def test_a_buffer_that_goes_bad_while_the_loss_stays_finite():
    path = script(f"""{TRAINING}
    model.register_buffer("average", torch.zeros(2))
    for step in range(12):
        out = model(torch.randn(8, 6))
        model.average.lerp_(out.detach()[: 8 * (step != 9)].mean(0), 0.1)  # born
        opt.zero_grad()
        out.square().mean().backward()
        opt.step()
    """)
    assert_as_at_the_default_level(path, op="mean", step=9)


def test_inference_with_no_steps():
    path = script("""
    model = nn.Linear(4, 4)
    with torch.inference_mode():
        for turn in range(6):
            scores = (model(torch.randn(8, 4)).abs() - 9.0 * (turn == 5)).log()  # born
            scores.softmax(-1).tolist()
    """)
    report = watch(path, "sentinel unsampled")
    assert_blamed(report, path, op="log")
    assert finding_of(report) == finding_of(watch(path))


def test_a_custom_op_is_not_run_again():
    path = script(f"""{TRAINING}
    calls = []

    @torch.library.custom_op("lab::fetch", mutates_args=())
    def fetch(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + 1

    for step in range(12):
        scale = (fetch(torch.zeros(8, 2)) - 2 * (step == 7)).log()  # born
        opt.zero_grad()
        (model(torch.randn(8, 6)) * scale).mean().backward()
        opt.step()
    print(len(calls))
    """)
    assert_as_at_the_default_level(path, op="log", step=7)


def test_a_fault_that_does_not_recur_is_called_so():
    path = script(f"""{TRAINING}
    import ctypes
    for step in range(12):
        out = model(torch.randn(8, 6))
        if step == 7:
            ctypes.c_float.from_address(torch._C.TensorBase.data_ptr(out)).value = math.nan
        opt.zero_grad()
        out.square().mean().backward()  # born
        opt.step()
    """)
    assert_blamed(watch(path, "sentinel"), path, cause="did-not-recur", step=7)


def test_ops_are_seen_again_after_an_optimizer_raised():
    path = script(f"""{TRAINING}
    for step in range(12):
        opt.zero_grad()
        (model(torch.randn(8, 6)).abs() * (step != 9)).sqrt().mean().backward()  # born
        opt.param_groups[0]["betas"] = None if step == 6 else (0.9, 0.999)
        try:
            opt.step()
        except TypeError:
            print("raised")
    """)
    assert_as_at_the_default_level(path, op="sqrt")


def test_growth_is_sampled_in_time_for_a_warning():
    path = TESTS / "zoo/torch_linear_sgd.py"
    outcome = run("--level", "sentinel", path)
    warned = int(outcome.stderr.split("whynan: warning at step ")[1].split(":")[0])
    assert outcome.report["findings"][0]["step"] - warned >= 10


@pytest.mark.parametrize(
    ("before", "inside", "op"),
    [("", "(x.abs() * keep).sqrt()", "sqrt"), ("", "x * keep.log()", "log"), (" / keep", "x * 2", "div")],
)
def test_ops_around_compiled_code_go_to_the_tape(before, inside, op):
    path = script(f"""{TRAINING}
    from torch._dynamo.utils import counters

    @torch.compile(backend="aot_eager")
    def terms(x, keep):
        return {inside}{"" if before else "  # born"}

    for step in range(12):
        opt.zero_grad()
        keep = torch.tensor(float(step != 9))
        out = model(torch.randn(8, 6)){before}{"  # born" if before else ""}
        terms(out, keep).mean().backward()
        opt.step()
    print(counters["stats"]["unique_graphs"])
    """)
    assert_as_at_the_default_level(path, op=op, step=9)


def test_a_compiled_optimizer_is_not_compiled_again():
    path = script(f"""{TRAINING}
    from torch._dynamo.utils import counters
    update = torch.compile(opt.step, backend="aot_eager")
    for step in range(8):
        opt.zero_grad()
        model(torch.randn(8, 6)).square().mean().backward()
        update()
    print(dict(counters["stats"]))
    """)
    report = watch(path, "sentinel")
    assert (report["verdict"], report["steps"]) == ("healthy", 8)
    assert report["stdout"] == watch(path, None)["stdout"]


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "tensor parallel"])
def test_a_rank_replays_alone(engine):
    """A repeated collective would hang the job, or change what the ranks compute."""
    path = script(
        f"""
        def work(rank):
            def loss_of(y, step):
                return (y.abs() * float((rank, step) != (1, 6))).sqrt().mean()  # born
            return train(parallel(Masked(), {engine!r}), loss_of, steps=8)

        launch(work, 2, "sentinel", None)
        """,
        prelude=f"{PRELUDE}import sys; sys.path.insert(0, {str(TESTS)!r}); from ranks import *\n",
    )
    watch(path, None, framework="distributed")
    report = reporting("explain", "trace").report
    assert_blamed(report, path, op="sqrt", rank=1, step=6)
    assert RESTED in gaps(report)
    assert Path("result-sentinel-0").read_text() == Path("result-None-0").read_text()


@pytest.mark.parametrize("engine", ["fsdp", "tensor parallel"])
@pytest.mark.parametrize(
    ("inner", "phase"),
    [("(y + 9) * sign", "forward"), ("y.abs() * (sign + 1)", "backward"), ("y * y + 1", None)],
)
def test_a_fault_inside_a_sharded_layer(engine, inner, phase):
    """FSDP has freed that layer's weights by the time that the loss shows it."""
    path = script(
        f"""
        def work(rank):
            model, signs = Masked(), iter([1] * 6 + [-1 if rank else 1, 1])
            def bend(layer, inputs, y):
                sign = next(signs)
                return ({inner}).sqrt()  # born
            model.first.register_forward_hook(bend)
            return train(parallel(model, {engine!r}), lambda y, step: y.square().mean(), steps=8)

        launch(work, 2, "sentinel", None)
        """,
        prelude=f"{PRELUDE}import sys; sys.path.insert(0, {str(TESTS)!r}); from ranks import *\n",
    )
    watch(path, None, framework="distributed")
    report = reporting("explain", "trace").report
    if phase is None:
        assert report["verdict"] == "healthy", report
    else:
        assert_blamed(report, path, op="sqrt", rank=1, step=6, phase=phase)
    assert RESTED in gaps(report)
    assert Path("result-sentinel-0").read_text() == Path("result-None-0").read_text()
