"""`whynan report` and the notebook's display, in Chromium."""

import json
import math
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from harness import REFERENCE, command, reporting, script, watch
from playwright.sync_api import expect, sync_playwright
from safetensors.numpy import save_file
from training_records import (
    CHART_STEP,
    PARAMETER_HASHES,
    PARAMETER_TABLE,
    STEP_SUMMARY,
    SYMPTOM,
    message,
    write_job,
)

pytestmark = pytest.mark.xdist_group("report")

HOSTILE = "</script><!--<img src=x onerror=alert(1)>"

# From step 40 on, the second layer's output grows until it overflows.
DIVERGING = f"""
    class Gain(nn.Module):
        def forward(self, x):
            return x * gain  # {HOSTILE}

    class Attend(nn.Module):
        def forward(self, x):
            future = torch.ones(4, 4).triu(1).bool()
            return x.masked_fill(future, -math.inf).softmax(-1) + x.masked_fill(future, -1e9).softmax(-1)

    model = nn.Sequential()
    model.attend, model.first, model.gain, model.last = Attend(), nn.Linear(4, 4), Gain(), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in range(90):
        gain = 10.0 ** max(step - 40, 0)
        model(torch.ones(4, 4)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture(scope="module")
def tab():
    """One for all tests, since each new one starts a process."""
    trouble = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: trouble.append(dialog.message))
        page.on("request", lambda request: request.url.endswith("/page.html") or trouble.append(request.url))
        yield page, trouble


@pytest.fixture
def page(tab):
    """Fails the test on a console message, a dialog, or a request for anything but the page."""
    page, trouble = tab
    trouble.clear()
    page.set_viewport_size({"width": 1100, "height": 700})
    page.emulate_media(color_scheme="light")
    yield page
    assert page.locator("img").count() == 0
    assert trouble == []


def show(page, *words, status=0):
    outcome = command("report", *words, "-o", "page.html")
    assert outcome.status == status, outcome.stderr
    page.goto(Path("page.html").absolute().as_uri())


def record(body, name="trace", **options):
    watch(script(body), out=name, **options)
    return name


def rows(page, section="tensors"):
    return page.locator(f"#{section} tbody tr:not(.detail)")


def peak_tip(page, panel=0):
    """The keyboard's focus starts on the largest cell."""
    page.locator(".plot").nth(panel).focus()
    return page.locator(".plot .tip").nth(panel)


def test_a_diverging_run_shows_its_line_its_path_and_where_growth_began(page):
    show(page, record(DIVERGING), "--as", "float16")
    expect(page.locator("h1")).to_contain_text("at step 79")
    expect(page.locator(".line.born").first).to_contain_text(HOSTILE)
    expect(page.locator(".code").first).to_contain_text("class Gain")
    expect(page.locator(".path .growth")).to_contain_text("steps 40–78gain")  # noqa: RUF001
    expect(page.locator(".path .birth").first).to_contain_text("mul gives")
    expect(page.locator(".path .sink").first).to_contain_text("optimizer.step()")
    expect(page.locator("#ignored")).to_contain_text("masked_fill")
    expect(page.locator("#precision .keep").first).to_contain_text("gain")

    page.get_by_label("Filter the heat map").fill("gain")
    expect(peak_tip(page)).to_contain_text("step 78")
    page.keyboard.press("ArrowRight")
    expect(page.locator(".plot .tip").first).to_contain_text("infinity")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Search the tensors")).to_have_value("gain")
    expect(rows(page).first.locator(".pill")).to_have_attribute("title", "10 -inf, 6 +inf")
    expect(page.locator(".detail figure").first).to_contain_text("Values at step 64")

    # Neither kind of mask counts as a magnitude, or as a bad value.
    page.get_by_label("Filter the heat map").fill("attend")
    expect(peak_tip(page)).to_contain_text("largest magnitude 2,")
    page.get_by_label("Search the tensors").fill("attend masked_fill")
    expect(rows(page).locator(".tag")).to_have_text(["holds a mask"])

    background = page.locator("body")
    light = background.evaluate("body => getComputedStyle(body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(background).not_to_have_css("background-color", light)
    page.get_by_role("button", name="Light theme").click()
    expect(background).to_have_css("background-color", light)
    page.set_viewport_size({"width": 380, "height": 800})
    expect(page.locator("html")).to_have_js_property("scrollWidth", 380)

    # A file that has changed is not quoted.
    Path("program.py").write_text("other = 1\n" * 40)
    show(page, "trace")
    expect(page.locator(".code").first.locator(".line")).to_contain_text([HOSTILE])
    expect(page.locator("body")).not_to_contain_text("other = 1")


def test_one_steps_spike_survives_in_ten_thousand(page):
    program = """
        weight, bias = torch.ones(2), nn.Parameter(torch.zeros(2))
        bias.grad = torch.ones(2)
        optimizer = torch.optim.SGD([bias])
        for step in range(10_000):
            scaled = weight * (31250 if step == 7777 else 2)
            optimizer.step()
    """
    show(page, record(program))
    assert Path("page.html").stat().st_size < 200_000
    expect(page.locator(".badge")).to_have_text("healthy")
    expect(peak_tip(page)).to_contain_text("scaled = weight")
    expect(peak_tip(page)).to_contain_text("steps 7776–7807largest magnitude 31200")  # noqa: RUF001
    page.locator("#tensors").get_by_role("button", name="Peak").click()
    rows(page).first.press("Enter")
    expect(page.locator(".detail:visible")).to_contain_text("31250 at step 7777")


def test_inference_is_drawn_by_call(page):
    program = """
        model = nn.Sequential(nn.Identity(), nn.ReLU())
        for size in [1.0, 2.0, 70.0, 3.0]:
            model(torch.tensor([size]))
    """
    show(page, record(program))
    expect(peak_tip(page)).to_contain_text("call 2largest magnitude 70")
    expect(page.locator("#training, #parameters")).to_have_count(0)


def training_tip(page):
    """The keyboard's focus starts on the root cause, or else on the last step."""
    page.locator(".curves").focus()
    return page.locator(".curves .tip")


def test_a_spike_is_marked_on_the_charts_of_training(page):
    program = f"""
        torch.manual_seed(0)
        model = nn.Sequential()
        model.add_module({HOSTILE!r}, nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        for step in range(150):
            x = torch.randn(32, 8)
            y = x.sum(1, keepdim=True) + 0.3 * torch.randn(32, 1)
            if step == 70:
                y[5] = 1e5
            loss = nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step == 70:
                print(loss.item(), model[0].weight.grad.norm().hypot(model[0].bias.grad[0]).item())
    """
    printed = watch(script(program), out="trace", level="ops")["stdout"].split()
    show(page, "trace")
    expect(page.locator("#verdict dt")).to_have_text(["Where", "Why", "Checked", "Fix"])
    expect(page.locator("#verdict dd")).to_contain_text(
        ["from step 70", "row 5 of the batch", "without row 5"]
    )
    expect(page.locator(".curves .title")).to_contain_text(
        ["Loss", "Gradient norm", "Learning rate", "Update size"]
    )
    expect(page.locator("[data-figure=loss]")).to_be_in_viewport()
    expect(page.locator(".flag.warning")).to_have_text("loss-spike, step 70")
    expect(training_tip(page)).to_contain_text("step 70the loss jumped")
    figures = [float(text) for text in training_tip(page).locator("div b").all_inner_texts()]
    assert figures[:3] == pytest.approx([*map(float, printed), 0.02], rel=0.01)
    page.keyboard.press("ArrowRight")
    expect(training_tip(page)).to_contain_text("step 71loss")
    expect(rows(page, "parameters").locator(".name")).to_have_text([f"{HOSTILE}.weight", f"{HOSTILE}.bias"])


def parameter(name, size):
    return message(2, name, 2, 10, 4, size, 0.5, 0.25, 1.0, 0.0, 1.0)


def test_a_million_steps_on_many_ranks_have_the_trainers_numbers(page):
    def rank(number):
        losses = [900.0 if number == 19 and index == 700 else 2.0 for index in range(1000)]
        return [
            message(CHART_STEP, 0, 5_000_000),
            *(message(STEP_SUMMARY, 0, 1000 * index, 1000, loss) for index, loss in enumerate(losses)),
            message(PARAMETER_TABLE, 0, parameter("shared", 1.0), parameter("own", 1.0 + (number == 19))),
            *[message(SYMPTOM, 5, 0, 0, 0, 700_000)] * (number == 19),
        ]

    show(page, write_job("trace", 1_000_000, *map(rank, range(20))))
    assert Path("page.html").stat().st_size < 700_000
    expect(page.locator("#training .note").first).to_contain_text("16 of 20 curves")
    expect(page.locator(".tick")).to_contain_text(["5,000,000", "5,100,000", "5,900,000"])
    expect(training_tip(page)).to_contain_text("2,000 steps from 5699000")
    expect(training_tip(page)).to_contain_text("rank 19loss 451, at most 900")
    expect(rows(page, "parameters")).to_contain_text(["sharedranks 0-19", "ownranks 0-18", "ownrank 19"])


def test_each_optimizer_has_a_curve_and_each_block_its_own_steps(page):
    program = """
        import whynan
        weights = [nn.Parameter(torch.ones(2)) for _ in range(3)]
        optimizers = [torch.optim.SGD([weight], lr=rate) for weight, rate in zip(weights, [0.5, 0.25, 0.125])]

        def train(*chosen):
            with whynan.watch() as run:
                for step in range(4):
                    for index in chosen:
                        optimizers[index].zero_grad()
                        weights[index].sum().backward()
                        optimizers[index].step()
            return run

        runs = train(2), train(0, 1)
        print("<meta charset=utf-8>", *(run._repr_html_() for run in runs))
    """
    Path("page.html").write_text(watch(script(program))["stdout"])
    page.goto(Path("page.html").absolute().as_uri())
    first, second = (page.frame_locator("iframe").nth(index) for index in range(2))
    expect(training_tip(first)).to_contain_text("learning rate 0.125")
    expect(first.locator(".tick")).to_have_text(["0", "1", "2", "3"])
    expect(rows(first, "parameters")).to_have_count(1)
    expect(second.locator("#training .legend .key")).to_have_text(["optimizer 1", "optimizer 2"])
    training_tip(second)  # a frame is drawn once it is in view
    expect(second.locator(".tick").first).to_have_text("4")
    expect(rows(second, "parameters")).to_have_count(2)


@pytest.mark.parametrize(
    ("whole", "real"), [(2**61, 1.7e308), (-(2**61), -1.7e308), (0, math.nan), (1, -math.inf), (-1, 5e-324)]
)
def test_absurd_records_of_training_are_shown(page, whole, real):
    def rank(number):
        figures = [real, -real, 0.0, real, real]
        extreme = [-(2**63), 2**63 - 1, whole]
        steps = [0, 1, 40, whole, -whole, 2**61]
        # Every kind, known or not, for a reason that is known and one that is not.
        symptoms = [
            message(
                SYMPTOM,
                kind,
                whole,
                0,
                0,
                whole,
                999,
                [7, 99][number],
                HOSTILE,
                99,
                whole,
                whole,
                real,
                -real,
                real,
                extreme,
                extreme[:1],
                real,
                real,
            )
            for kind in range(8)
        ]
        return [
            *(message(STEP_SUMMARY, 0, step, count, *figures) for step in steps for count in [whole, 2**61]),
            message(STEP_SUMMARY, whole, 2, 1, *(-figure for figure in figures)),
            *(message(CHART_STEP, step, whole) for step in steps),
            message(PARAMETER_TABLE, 0, message(2, HOSTILE, 99, whole, whole, *figures, real, 1)),
            message(PARAMETER_TABLE, 5),
            *(message(PARAMETER_HASHES, 0, step, [extreme[number]], [whole]) for step in steps),
            message(PARAMETER_HASHES, 0, 3, extreme, []),
            *symptoms,
        ]

    trace = write_job("trace", whole, rank(0), rank(1))
    causes = {finding["cause"] for finding in reporting("explain", trace).report["findings"]}
    assert len(causes) == 6 and "replica-drift" in causes
    show(page, trace)
    expect(training_tip(page)).to_contain_text("step")
    expect(rows(page, "parameters").first).to_contain_text(HOSTILE)


def test_skipped_steps_are_shown_and_not_blamed(page):
    program = """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
        for step in range(8):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.ones(4)).float().sum()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    show(page, record(program))
    expect(page.locator("#loss-scale")).to_contain_text("3 steps skipped")
    expect(page.locator("#heat .legend .key")).to_have_text(["non-finite, not blamed", "nothing recorded"])


@pytest.mark.parametrize(
    ("dump", "keys"),
    [
        ("dump_v1", ["NaN"]),
        ("dump_v2_FULL_HEALTH", ["NaN", "infinity"]),
        ("dump_v2_CURT_HEALTH", ["NaN or infinite", "finite, size unknown"]),
    ],
)
def test_a_dump_beside_a_checkpoint(page, dump, keys):
    shutil.copytree(REFERENCE / dump, "logs")
    np.save("logs/checkpoint.npy", np.ones(2))
    show(page, "logs")
    expect(page.locator(".badge")).to_have_text("fault")
    expect(rows(page).first.locator(".tag.fault")).to_be_visible()
    expect(page.locator("#heat .legend .key")).to_contain_text(keys)


def test_a_dump_without_values_is_not_called_healthy(page):
    show(page, REFERENCE / "dump_v2_NO_TENSOR")
    expect(page.locator(".badge")).to_have_text("unchecked")
    expect(page.locator(".gaps")).to_be_visible()


def layers(count):
    values = np.random.default_rng(0).normal(size=(count, 8)).astype(np.float32)
    return {f"layers.{index % 100}.part{index // 100}": row for index, row in enumerate(values)}


def test_a_scan_of_many_tensors_is_searched_and_sorted(page):
    weights = layers(3000)
    weights["layers.7.part3"][5] = np.nan
    weights["layers.42.part9"][0] = 70_000
    weights[HOSTILE] = np.ones(2, np.float32)
    save_file(weights, "model.safetensors")
    show(page, "model.safetensors", "--as", "float16")
    expect(page.locator("h1")).to_contain_text("layers.7.part3")
    expect(page.locator("#verdict dd").first).to_have_text("tensor layers.7.part3, in model.safetensors")
    expect(page.locator("#tensors .pager")).to_contain_text("of 3,001")
    expect(rows(page).first).to_contain_text("layers.7.part3")
    expect(page.locator(".detail figure").first).to_be_visible()
    expect(rows(page, "precision").first).to_contain_text("layers.42.part9")
    expect(peak_tip(page)).to_contain_text("layers.*.part9layer 42")

    page.locator("#tensors").get_by_role("button", name="Largest").click()
    expect(rows(page).first).to_contain_text("layers.42.part9")
    page.get_by_label("Search the tensors").fill("PART29 layers.")
    page.locator("#tensors").get_by_role("button", name="Tensor").click()
    expect(rows(page).nth(2)).to_contain_text("layers.2.part29")
    page.locator("#tensors").get_by_role("button", name="Next").click()
    expect(rows(page).first).to_contain_text("layers.25.part29")
    page.get_by_label("Search the tensors").fill("onerror")
    expect(rows(page).locator(".name")).to_have_text([HOSTILE])


def test_an_unreadable_file_is_named_beside_the_others(page):
    save_file(layers(2), "good.safetensors")
    header = json.dumps({"a": {"dtype": "F32", "shape": [9], "data_offsets": [0, 36]}}).encode()
    cut = os.fsdecode(b"cut\xff.safetensors")
    Path(cut).write_bytes(struct.pack("<Q", len(header)) + header)
    show(page, "good.safetensors", cut, status=2)
    expect(page.locator(".gaps")).to_contain_text("cut\ufffd.safetensors")
    expect(rows(page)).to_have_count(2)
    expect(page.locator(".badge")).not_to_have_text("healthy")


def test_a_diff_of_weights(page):
    weights = layers(300)
    save_file(weights, "a.safetensors")
    weights["layers.5.part1"][2] += 0.5
    save_file(weights, "b.safetensors")
    show(page, "--diff", "a.safetensors", "b.safetensors")
    expect(page.locator(".badge")).to_have_text("fault")
    expect(rows(page).first).to_contain_text("layers.5.part1")
    expect(rows(page).first.get_by_role("cell", name="0.5", exact=True)).to_be_visible()
    expect(peak_tip(page)).to_contain_text("layers.*.part1layer 5")


def test_a_diff_of_runs(page):
    program = """
        x = torch.arange(6.0)
        y = x * {}
        print(y.exp().sum().item())
    """
    show(page, "--diff", record(program.format(2), "a"), record(program.format(3), "b"))
    expect(page.locator(".badge")).to_have_text("fault")
    expect(page.locator(".line.born").first).to_contain_text("y = x *")


def test_notebook_cells_keep_to_themselves(page):
    program = f"""
        import whynan
        with whynan.watch() as first:
            torch.tensor(-1.0).log().item()  # {HOSTILE} " '
        with whynan.watch() as second:
            torch.ones(2).tanh()
        torch.ones(2).cos()
        print("<meta charset=utf-8><h1>Notebook</h1>", first._repr_html_(), second._repr_html_())
    """
    Path("page.html").write_text(watch(script(program))["stdout"])
    page.goto(Path("page.html").absolute().as_uri())
    first, second = (page.frame_locator("iframe").nth(index) for index in range(2))
    expect(first.locator(".line.born")).to_contain_text(HOSTILE)
    expect(second.locator(".badge")).to_have_text("healthy")
    expect(rows(second).locator("td:nth-child(2)")).to_have_text(["ones", "tanh"])
    expect(page.locator("h1")).to_have_css("font-size", "32px")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([REFERENCE / "dump_v1", "-o", "no/page.html"], "no/page.html: cannot be written: its folder"),
        ([REFERENCE / "dump_v1", "-o", "."], ".: cannot be written: Is a directory"),
        (["a.npy", "-o", "./a.npy"], "./a.npy: cannot be written: it is also an input"),
        (["missing", "-o", "page.html"], "missing: no such"),
        (["--diff", "a.npy", "-o", "page.html"], "--diff takes two paths"),
    ],
)
def test_bad_arguments_leave_no_page(words, message):
    np.save("a.npy", np.ones(2))
    outcome = command("report", *words)
    assert outcome.status == 2 and message in outcome.stderr, outcome.stderr
    assert os.listdir() == ["a.npy"] and np.load("a.npy").sum() == 2


def test_a_line_that_loses_digits_shows_its_check_and_the_errors_by_module(page):
    body = """
        class Shift(nn.Module):
            def forward(self, x):
                return (x + 100) - 100

        model = nn.Sequential()
        model.first, model.shift, model.last = nn.Linear(8, 8), Shift(), nn.Linear(8, 8)
        print(model.bfloat16()(torch.randn(8, 8).bfloat16()))
        """
    show(page, record(body, level="shadow"), "--as", "bfloat16")
    expect(page.locator("h1")).to_contain_text("off, by rounding")
    expect(page.locator(".facts")).to_contain_text("with only this line in float32")
    expect(rows(page, "rounding").filter(has=page.locator("i.nan")).locator("code")).to_have_text(
        ["shift", "last"]
    )
    expect(rows(page, "ranking").first).to_contain_text("shift")
