"""Finite memory that was never written: found where it reaches a result, and nowhere else."""

import ctypes
import runpy

import pytest
from harness import assert_blamed, script, watch

import whynan

PRELUDE = """\
import ctypes, math, numpy as np, torch; from torch import nn; torch.manual_seed(0)
import torch.nn.functional as F
x = torch.randn(6, 4)
"""

FAULTY = {
    "part read whole": """
        scores = torch.empty(10)  # born
        for i in range(9):
            scores[i] = x[0, 0]
        scores.mean().item()
    """,
    "forgotten bias": """
        weight = nn.Parameter(torch.empty(3, 4))
        bias = nn.Parameter(torch.Tensor(3))  # born
        nn.init.xavier_uniform_(weight)
        F.cross_entropy(F.dropout(F.linear(x, weight, bias)), torch.zeros(6).long()).backward()
    """,
    "rows of a large table, by their ids": """
        table = torch.empty(100_000, 32)  # born
        table[torch.tensor([5, 70])] = torch.randn(2, 32)
        F.embedding(torch.tensor([5, 70, 5]), table).sum().item()
        F.embedding(torch.tensor([5, 71]), table).sum().item()
    """,
    "elements of a large matrix": """
        table = torch.empty(2000, 2000)  # born
        table[0] = 1
        table[torch.tensor([0, 1]), torch.tensor([3, 4])].sum().item()
    """,
    "accumulator": """
        total = torch.empty_like(x[0])  # born
        for row in x:
            total += row
        (total / 6).numpy()
    """,
    "column": """
        batch = x.new_empty(6, 4)  # born
        batch[:, :3] = x[:, :3]
        nn.Linear(4, 1)(batch).square().mean().backward()
    """,
    "rows by index": """
        out = torch.empty(6, 4)  # born
        out[torch.tensor([0, 1, 2, 4, 5])] = x[:5]
        out.tolist()
    """,
    "skip_init and a cast": """
        layer = nn.utils.skip_init(nn.Linear, 4, 3)  # born
        layer.double()(x.double()).argmax(1)
    """,
    "accuracy": """
        logits = torch.empty(6, 4)  # born
        logits[:5] = x[:5]
        (logits.argmax(1) == 0).sum().item()
    """,
    "new rows of a large table": """
        table = torch.empty(1 << 21, 8)  # born
        table[:100].normal_()
        F.embedding(torch.tensor([[3, 100]]), table).sum().item()
    """,
    "large layer": """
        weight = torch.empty(2048, 2048)  # born
        (torch.randn(2, 2048) @ weight).tanh().sum().item()
    """,
    "momentum": """
        weight = nn.Parameter(torch.ones(4))
        velocity = torch.empty_like(weight)  # born
        (x @ weight).sum().backward()
        with torch.no_grad():
            weight -= velocity.mul_(0.9).add_(weight.grad)
    """,
    "resize": """
        grown = torch.ones(4)
        grown.resize_(8)  # born
        grown.sum().item()
    """,
}

HEALTHY = {
    "only the written rows of a large table": """
        table, ids = torch.empty(100_000, 32), torch.tensor([5, -70])
        table[ids] = torch.randn(2, 32)
        (table[ids].sum() + table[ids, torch.tensor([3, 31])].sum()).item()
    """,
    "dropped rows": """
        batch = torch.empty(6, 4)
        batch[:4] = x[:4]
        layer, keep = nn.Linear(4, 2), torch.arange(6) < 4
        layer(batch).tanh()[:4].sum().backward()
        torch.where(keep[:, None], layer(batch), 0).sum().item()
        layer(batch)[keep].tolist()
        layer(batch).masked_fill(~keep[:, None], 0).sum().item()
        layer(batch).argmax(1)[:4].tolist()
        F.cross_entropy(layer(batch), torch.where(keep, 1, -100)).backward()
        (layer.weight.grad.sum() + batch[torch.tensor([0, 3])].sum()).item()
    """,
    "masked keys": """
        keys = torch.empty(6, 4)
        keys[:4] = x[:4]
        (x @ keys.T + torch.where(torch.arange(6) < 4, 0, -1e9)).softmax(1).square().sum().item()
    """,
    "unread operands": """
        torch.addmm(torch.empty(6, 6), x, x.T, beta=0).sum().item()
        torch.empty(1, 6, 6).baddbmm_(x[None], x.T[None], beta=0).sum().item()
        torch.exp(x, out=torch.empty(6, 4)).sum().item()
        torch.empty(6, 4).new_ones(3).sum().item()
        torch.empty(6, 4).mul_(0).sum().item()
        F.rrelu(x, training=True).sum().item()
    """,
    "pieces": """
        out = torch.empty_like(x)
        out[:, 0::2], out[:, 1::2] = x[:, :2], x[:, 2:]
        out.sum().item()
        out, picked = torch.empty_like(x), x > 0
        out[picked], out[~picked] = 1, 2
        out.sum().item()
        torch.empty_like(x).scatter_(1, x.argsort(1), x).sum().item()
        torch.ones(2).resize_(6, 4).copy_(x).sum().item()
    """,
    "cast before it is initialised": """
        layer = nn.utils.skip_init(nn.Linear, 4, 3).double().float()
        layer.weight.data.normal_()
        layer.bias.data = torch.zeros(3)
        layer(x).sum().backward()
        for init in nn.init.orthogonal_, nn.init.trunc_normal_, nn.init.eye_, nn.init.kaiming_normal_:
            init(torch.empty(4, 4)).sum().item()
    """,
    # These writes miss the sampled bytes, so only the hooks can know of them.
    "written by address": """
        first, second, third = (torch.empty(4096) for _ in range(3))
        first.numpy()[64:72] = 0
        ctypes.memset(second.data_ptr() + 256, 0, 32)
        torch.from_dlpack(third).numpy()[64:72] = 0
        (first + second + third)[64:72].sum().item()
    """,
    "written with no hook": """
        out = torch.empty(6, 4)
        ctypes.memmove(torch._C.TensorBase.data_ptr(out), np.random.rand(24).astype("f").tobytes(), 96)
        out.sum().item()
    """,
    "written by compiled code": """
        out = torch.empty(4096)
        torch.compile(lambda t: t[64:72].zero_(), backend="aot_eager")(out)
        out[64:72].sum().item()
    """,
    "saved with spare room": """
        memory = torch.empty(100, 4)
        memory[:6] = x
        torch.save(memory, "memory.pt")
        torch.load("memory.pt")[:6].sum().item()
    """,
    "silenced": """
        torch.empty(4).sum().item()  # whynan: ignore
    """,
}


def report_of(path):
    with whynan.watch(out=path.parent / "trace") as run:
        runpy.run_path(str(path))
    return run.to_dict()


@pytest.fixture(autouse=True)
def finite_garbage():
    """An old NaN in a new block is a fault by another rule, so glibc fills each with finite numbers."""
    perturb = -6
    ctypes.CDLL(None).mallopt(perturb, 0xC3)
    yield
    ctypes.CDLL(None).mallopt(perturb, 0)


@pytest.mark.parametrize("body", FAULTY.values(), ids=FAULTY)
def test_it_reaches_a_result(body):
    path = script(body, prelude=PRELUDE)
    finding = assert_blamed(report_of(path), path, "warning", cause="uninitialised-memory")
    assert "had not been written" in finding["explanation"]


@pytest.mark.parametrize("body", HEALTHY.values(), ids=HEALTHY)
def test_it_reaches_none(body):
    report = report_of(script(body, prelude=PRELUDE))
    assert report["verdict"] == "healthy", report["findings"]


def test_a_large_table_is_not_paged_in():
    path = script("""
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096

        torch.ones(3, 8)[torch.tensor([0])].sum().item()
        before = resident()
        table = torch.empty(1 << 25, 8)  # born
        table[:10] = 1
        table[torch.tensor([9, 10])].sum().item()
        assert resident() - before < 32 << 20
    """)
    finding = assert_blamed(watch(path), path, "warning", cause="uninitialised-memory")
    assert "268,435,376 of its 268,435,456 elements" in finding["explanation"]
