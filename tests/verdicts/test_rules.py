"""Rules that need a training loop or an error, and so have no program in cases/."""

from pathlib import Path

import pytest
from harness import assert_blamed, script, watch


def test_a_clamp_is_wrong_only_if_the_true_value_is_inside_its_bound():
    body = """
        total = torch.full((1024,), 100.0).half().sum()  # born
        print((total / 1024).clamp(max={}).item())
    """
    path = script(body.format(255))
    assert_blamed(watch(path), path, "warning", cause="clamped-overflow")
    assert watch(script(body.format(50), "lower.py"))["verdict"] == "healthy"


@pytest.mark.parametrize(("test", "verdict"), [("error > 0.1", "fault"), ("not error <= 0.1", "healthy")])
def test_a_nan_that_ends_a_loop_and_one_that_keeps_it_going(test, verdict):
    path = script(f"""
        x = torch.tensor(-3.0)
        error = x.log()
        while {test}:
            x = x + 1
            error = x.log()
    """)
    assert watch(path)["verdict"] == verdict


@pytest.mark.parametrize("call", ["cholesky(matrix)", "inv(matrix)", "solve(matrix, torch.ones(2))"])
def test_a_refused_matrix_is_a_fault_only_if_the_program_dies_of_it(call):
    path = script(f"matrix = torch.ones(2, 2)\ntorch.linalg.{call}  # born\n")
    found = assert_blamed(watch(path, may_fail=True), path, op="linalg_" + call.partition("(")[0])
    assert "matrix" in found["explanation"]
    caught = f"matrix = torch.ones(2, 2)\ntry:\n    torch.linalg.{call}\nexcept RuntimeError:\n    matrix + 1"
    assert watch(script(caught, "caught.py"))["verdict"] == "healthy"


@pytest.mark.parametrize(
    ("call", "verdict"),
    [
        ("torch.multinomial(x, 1)", "fault"),
        ("x @ torch.ones(3)", "healthy"),
        ("torch.linalg.cholesky(x[None])", "healthy"),
        ("refuse(x, 'bad size')", "warning"),
        ("refuse(x, 'bad value')", "warning"),
    ],
)
def test_the_op_and_not_its_message_says_whether_a_value_raised_an_error(call, verdict):
    path = script(f"""
        @torch.library.custom_op("lab::refuse", mutates_args=())
        def refuse(x: torch.Tensor, message: str) -> torch.Tensor:
            raise RuntimeError(message)
        x = torch.tensor([1.0, -1.0]).sqrt()
        {call}
    """)
    assert watch(path, "python", may_fail=True)["verdict"] == verdict


@pytest.mark.parametrize("function", ["__init__", "set_up"])
@pytest.mark.parametrize(("keep", "verdict"), [("register_buffer", "healthy"), ("__setattr__", "warning")])
def test_a_saved_table_is_excused_for_being_a_buffer(function, keep, verdict):
    path = script(f"""
        def {function}():
            return 1 / torch.linspace(1, 0, 10)
        layer = nn.Linear(2, 2)
        layer.{keep}("gains", {function}())
        torch.save([layer.state_dict(), layer.gains], "saved.pt")
    """)
    assert watch(path)["verdict"] == verdict


@pytest.mark.parametrize("folder", ["work", "site-packages", "lib/python3.11"])
def test_a_folder_is_no_library_for_its_name(folder):
    Path(folder).mkdir(parents=True)
    path = script("torch.tensor([1.0, -1.0]).sqrt().tolist()  # born\n", f"{folder}/program.py")
    assert assert_blamed(watch(path), path)["stack"][0]["file"] == str(path)


@pytest.mark.parametrize("name", ["share", "div", "softmax"])
def test_a_custom_op_is_not_taken_for_the_op_that_it_is_named_like(name):
    path = script(f"""
        @torch.library.custom_op("lab::{name}", mutates_args=())
        def share(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            return x / y
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(8):
            model(torch.ones(2)).backward(), optimizer.step()
            print(share(torch.tensor(0.0), torch.tensor(float(step))).item())  # born
    """)
    found = assert_blamed(watch(path), path, cause="domain-error")
    assert found["op"] == (name if name == "share" else f"lab::{name}")


def test_a_row_that_two_masks_leave_empty_names_both():
    path = script("""
        scores = torch.ones(2, 3).masked_fill(torch.tensor([True, False, False]), -math.inf)
        scores = scores + torch.tensor([[0, 0, 0], [0, -math.inf, -math.inf]])
        print(scores.argmax(-1))  # born
    """)
    found = assert_blamed(watch(path), path, "warning", cause="fully-masked-row")
    assert "program.py:3" in found["explanation"] and "program.py:4" in found["explanation"]


def test_a_mask_that_has_changed_its_sign():
    path = script("""
        scores = torch.ones(3).masked_fill(torch.tensor([False, False, True]), -math.inf) / -1
        print(scores.softmax(0).sum().item())  # born
    """)
    assert "+inf" in assert_blamed(watch(path), path, cause="mask-turned-nan")["explanation"]


def test_a_share_is_not_said_of_a_broadcast_divisor():
    path = script("print((torch.zeros(2, 4) / torch.zeros(2, 1)).sum().item())  # born\n")
    assert "in the result, 8 of 8" in assert_blamed(watch(path), path)["explanation"]


@pytest.mark.parametrize(("entry", "verdict"), [(3, "healthy"), (9, "fault")])
def test_a_pole_in_a_table_does_harm_once_it_is_read(entry, verdict):
    path = script(f"""
        layer = nn.Linear(2, 2)
        layer.register_buffer("gains", 1 / torch.linspace(1, 0, 10))
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        (layer(torch.ones(2)) * layer.gains[{entry}]).square().sum().backward()
        optimizer.step()
    """)
    assert watch(path)["verdict"] == verdict


@pytest.mark.parametrize(
    "metric", ["torch.full((2,), math.nan).nanmean().item()", "(torch.tensor(0.0) / step).item()"]
)
def test_an_undefined_metric_is_a_warning(metric):
    path = script(f"""
        w = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([w], 0.1)
        for step in range(3):
            print({metric})  # born
            w.square().sum().backward()
            optimizer.step()
    """)
    assert_blamed(watch(path), path, "warning")


@pytest.mark.parametrize(("kind", "verdict"), [("nn.Parameter(table)", "fault"), ("table", "healthy")])
def test_a_nan_marks_a_gap_in_data_but_not_in_a_weight(kind, verdict):
    path = script(f"table = torch.tensor([1.0, math.nan])\nprint((torch.ones(2) * {kind}).tolist())")
    assert watch(path)["verdict"] == verdict


@pytest.mark.parametrize(("datum", "verdict"), [(-1.0, "warning"), (1.0, "healthy")])
def test_a_sampler_that_rejects_some_proposals_or_all(datum, verdict):
    path = script(f"""
        logs = torch.tensor([2.0, {datum}]).log()
        density = lambda scale: -(logs / scale).square().sum() - scale.log()
        scale = torch.tensor(0.5)
        for _ in range(100):
            proposal = scale + torch.randn(())
            if torch.rand(()).log() < density(proposal) - density(scale):
                scale = proposal
        print(scale.item())
        """)
    assert watch(path)["verdict"] == verdict
