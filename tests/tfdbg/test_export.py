"""`whynan export`, served by a real TensorBoard on loopback."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import REFERENCE, TESTS, command, reporting, script

from whynan import summary, tfdbg

pytestmark = pytest.mark.xdist_group("export")
EXAMPLE = TESTS.parent / "examples/train.py"


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "trace"
    assert command("run", "--out", folder, EXAMPLE).status == 1
    return folder


def export(path, to, out="logs"):
    outcome = command("export", path, "--to", to, "-o", out)
    assert (outcome.status, outcome.stderr) == (0, "")


@contextmanager
def tensorboard():
    options = "--logdir", "logs", "--host", "127.0.0.1", "--port", "0", "--load_fast", "false"
    with subprocess.Popen(
        [sys.executable, "-m", "tensorboard.main", *options], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            yield next(
                found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+/", line))
            )
        finally:
            server.kill()


def fetch(url, route, ready=bool, **query):
    """TensorBoard loads its data in the background."""
    request = f"{url}data/plugin/{route}?{urllib.parse.urlencode(query)}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(300):
        try:
            with opener.open(request) as response:
                answer = json.load(response)
        except urllib.error.HTTPError as error:
            answer = error.read()
        if not isinstance(answer, bytes) and ready(answer):
            return answer
        time.sleep(0.2)
    pytest.fail(f"{request}: {answer}")


def test_a_pytorch_trace_opens_in_debugger_v2(trace):
    from playwright.sync_api import expect, sync_playwright

    export(trace, "tfdbg2")
    ops = reporting("explain", trace).report["ops"]
    run = "__default_debugger_run__"
    with tensorboard() as url, sync_playwright() as playwright:
        fetch(url, "debugger-v2/runs")
        fetch(
            url, "debugger-v2/execution/digests", lambda answer: answer["num_digests"] == ops, run=run, end=0
        )
        alert = fetch(url, "debugger-v2/alerts", run=run, end=1)["alerts"][0]
        assert (alert["op_type"], alert["num_pos_inf"], alert["size"]) == ("sqrt_backward/div", 1, 16)

        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1500, "height": 950}
        )
        page.route(lambda address: not address.startswith(url), lambda route: route.abort())
        page.goto(url + "#debugger-v2")
        page.locator(".alerts-breakdown-container").get_by_text("NaN/∞").click(timeout=60_000)
        page.locator(".execution-digest.InfNanAlert").first.click()
        expect(page.locator("execution-data-component")).to_contain_text("sqrt_backward/div")
        expect(page.locator("stack-trace-component")).to_contain_text("train.py")
        expect(page.locator(".stack-frame-container").last).to_contain_text("Line 10")
        index = [path for _, path in fetch(url, "debugger-v2/source_files/list", run=run)].index(str(EXAMPLE))
        assert (
            fetch(url, "debugger-v2/source_files/file", run=run, index=index)["lines"]
            == EXAMPLE.read_text().splitlines()
        )


def test_tensorboard_serves_each_modules_health(trace):
    export(trace, "tensorboard")
    with tensorboard() as url:
        nans = fetch(
            url, "scalars/scalars", lambda points: len(points) == 40, run=".", tag="encoder.0/activations/nan"
        )
        assert [value for _, _, value in nans] == [0] * 10 + [2 * 16 * 32] * 30
        assert {"head/gradients", "encoder.2/activations"} <= set(fetch(url, "histograms/tags")["."])
        histograms = fetch(url, "histograms/histograms", run=".", tag="head/activations")
        assert [(step, sum(count for _, _, count in bins)) for _, step, bins in histograms] == [
            (step, 16) for step in (0, 1, 2, 4, 8)
        ]


def test_exported_values_are_the_modules_own():
    path = script("""
        model = nn.Sequential(nn.Linear(3, 5), nn.Tanh())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            y = model(torch.randn(7, 3))
            y.sum().backward()
            optimizer.step()
            print(y.min().item(), y.max().item())
    """)
    printed = command("run", "--level", "full", path).stdout
    export("whynan-runs", "tensorboard")
    events = summary.read_events(next(Path("logs").iterdir())).events
    found = [value.histogram for event in events for value in event.values if value.tag == "1/activations"]
    assert "".join(f"{histogram.min} {histogram.max}\n" for histogram in found) == printed


@pytest.mark.parametrize(
    "folder", ["dump_v1", "dump_v2_CURT_HEALTH", "dump_v2_FULL_HEALTH", "dump_v2_FULL_TENSOR"]
)
def test_a_dump_exports_too(folder):
    export(REFERENCE / folder, "tfdbg2", "v2")
    [dump] = tfdbg.read_v2("v2")
    assert not dump.problems and len(dump.executions) > 60
    before, after = (
        reporting("explain", path).report["findings"][0]["op"] for path in (REFERENCE / folder, "v2")
    )
    assert before == after
    export(REFERENCE / folder, "tensorboard")
    assert any(
        value.tag.endswith("/bad_tensors") and value.simple_value
        for event in summary.read_events(next(Path("logs").iterdir())).events
        for value in event.values
    )


def test_refusals(trace):
    export(trace, "tfdbg2")
    Path("file").touch()
    for path, out, message in (
        (trace, "logs", "already holds a dump"),
        (trace, "file/x", "cannot be written"),
        ("none", "x", "no such"),
    ):
        outcome = command("export", path, "--to", "tfdbg2", "-o", out)
        assert outcome.status == 2 and message in outcome.stderr


def test_the_command_that_it_suggests_can_be_pasted(trace):
    folder = "bob's $logs; é"
    suggestion = command("export", trace, "--to", "tfdbg2", "-o", folder).stdout.partition("with: ")[2]
    assert shlex.split(suggestion) == ["tensorboard", "--logdir", folder]
