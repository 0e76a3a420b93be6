import json

import pytest
import torch
from harness import reporting, script, watch

import whynan


def test_each_block_has_a_verdict_of_its_own():
    with whynan.watch() as first:
        torch.tensor(-1.0).sqrt().item()
    with whynan.watch() as second:
        torch.tensor(1.0).sqrt().item()
    assert (first.verdict, second.verdict) == ("fault", "healthy")
    (finding,) = first.findings
    assert (finding.op, finding.cause, finding.stack[0].file) == ("sqrt", "sqrt-of-negative", __file__)
    assert second.findings == []


def test_blocks_nest():
    with whynan.watch() as outer:
        torch.tensor(-1.0).sqrt().item()
        with whynan.watch() as inner:
            torch.ones(2).sum().item()
        assert outer.verdict == "fault"
    assert inner.verdict == "healthy"


def test_a_block_with_no_op_is_unchecked():
    with whynan.watch() as run:
        pass
    assert run.verdict == "unchecked"


def test_nothing_stays_patched():
    before = torch.Tensor.tolist, torch.Tensor.__repr__, torch.amp.GradScaler.step
    with whynan.watch() as run:
        torch.ones(1).sum()
    torch.tensor(-1.0).sqrt().item()
    assert (torch.Tensor.tolist, torch.Tensor.__repr__, torch.amp.GradScaler.step) == before
    assert run.verdict == "healthy"


def test_explain_gives_the_same_report():
    with whynan.watch(out="a trace, é") as run:
        (torch.zeros(2) / 0).tolist()
    stored = reporting("explain", run.to_dict()["trace"]).report
    assert stored["findings"] == json.loads(json.dumps(run.to_dict()))["findings"] != []


def test_a_run_prints_as_its_report():
    with whynan.watch() as run:
        torch.tensor(-1.0).log().item()
    assert repr(run).startswith("whynan: FAULT")


def test_stopping_leaves_the_weights_whole():
    weight = torch.nn.Parameter(torch.tensor([0.0, 4.0]))
    optimizer = torch.optim.SGD([weight], lr=1)
    with pytest.raises(whynan.StoppedOnFault), whynan.watch(stop_on_fault=True) as run:
        weight.sqrt().sum().backward()
        optimizer.step()
    assert weight.tolist() == [0, 4]
    assert run.findings[0].cause == "sqrt-gradient-at-zero"


def test_bad_arguments():
    with pytest.raises(ValueError, match="level"), whynan.watch(level="most"):
        pass
    with whynan.watch(out="trace"):
        pass
    with pytest.raises(ValueError, match="trace: already holds a trace"), whynan.watch(out="trace"):
        pass


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_numpy_error_of_an_earlier_block_is_not_blamed():
    import numpy as np

    with whynan.watch():
        np.log(-np.ones(1))
    with whynan.watch() as run:
        torch.from_numpy(np.genfromtxt(["1,"], delimiter=",")).sum().item()
    assert run.findings[0].cause == "nan-in-input"


def test_a_block_covers_the_processes_that_it_starts():
    child = "import torch; torch.tensor(-1.0).{}().item()"
    path = script(f"""
        import multiprocessing, subprocess, sys
        worker = multiprocessing.get_context("spawn").Process(target=exec, args=({child.format("log")!r},))
        sys.modules["__main__"].__file__ = None  # or the worker would run this again
        worker.start()
        subprocess.run([sys.executable, "-c", {child.format("sqrt")!r}], check=True)
        worker.join()
    """)
    assert {finding["op"] for finding in watch(path)["findings"]} == {"log", "sqrt"}
