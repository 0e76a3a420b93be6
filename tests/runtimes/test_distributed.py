"""Jobs of several ranks: who is blamed, what stays quiet, and what is left after a kill."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import (
    PRELUDE,
    TESTS,
    TIMEOUT,
    WHYNAN,
    assert_as_labelled,
    assert_blamed,
    gaps,
    labels,
    reporting,
    run,
    script,
    watch,
)

IMPORTS = PRELUDE + (f"import os, sys; sys.path.insert(0, {str(TESTS)!r}); from ranks import *\n")
ENGINES = pytest.mark.parametrize(
    ("engine", "count", "mode"),
    [
        ("ddp", 2, "native"),
        ("ddp", 4, "native"),
        ("ddp", 2, "python"),
        ("ddp", 2, "deferred"),
        ("fsdp", 2, "native"),
        ("fsdp", 4, "native"),
        ("fsdp", 2, "python"),
        ("fsdp", 2, "deferred"),
    ],
)


def job(body, count=2, modes=("native",)):
    """`body` defines work(rank). Returns its file and the merged report."""
    path = script(body, prelude=IMPORTS)
    path.write_text(f"{path.read_text()}\nlaunch(work, {count}, *{modes})\n")
    watch(path, None, framework="distributed")
    return path, reporting("explain", "trace").report


def assert_quiet(report):
    assert (report["verdict"], report["findings"], report["cut_short"]) == ("healthy", [], None), report
    assert not gaps(report)


@ENGINES
def test_a_fault_on_one_rank_is_blamed_on_that_rank(engine, count, mode):
    path, report = job(
        f"""
        def work(rank):
            def loss_of(y, step):
                rows = torch.full((8, 1), float((rank, step) != ({count - 1}, 2)))
                return (y * rows).sum() / rows.sum()  # born
            train(parallel(Masked(), {engine!r}), loss_of)
        """,
        count,
        (mode,),
    )
    found = assert_blamed(report, path, op="div", phase="forward", step=2, rank=count - 1, ranks=[count - 1])
    assert len(report["findings"]) == 1
    assert found["spread"]["op"] == {"ddp": "all_reduce", "fsdp": "reduce_scatter"}[engine]
    assert found["spread"]["ranks"] == list(range(count - 1))


@ENGINES
def test_a_healthy_job_is_quiet_and_bit_identical(engine, count, mode):
    _, report = job(
        f"""
        def work(rank):
            torch.use_deterministic_algorithms(True)  # fills receive buffers with NaN
            return train(parallel(Masked(), {engine!r}), lambda y, step: y.square().mean())
        """,
        count,
        (mode, None),
    )
    assert_quiet(report)
    assert (report["steps"], report["ranks"]["count"]) == (4, count)
    for rank in range(count):
        assert Path(f"result-{mode}-{rank}").read_text() == Path(f"result-None-{rank}").read_text()


def test_a_derivative_that_harms_only_the_shard_of_another_rank():
    path, report = job("""
        class Scale(nn.Module):
            def __init__(self):
                super().__init__()
                self.scale = nn.Parameter(torch.ones(6))
            def forward(self, x):
                x[:, 0] = dist.get_rank() - 1.0
                return (x * self.scale).square().sqrt()  # born
        def work(rank):
            model = parallel(Scale(), "fsdp")
            opt = torch.optim.SGD(model.parameters(), lr=0.1)
            model(torch.ones(2, 6)).sum().backward()
            opt.step()
    """)
    found = assert_blamed(report, path, op="sqrt", phase="backward", cause="sqrt-gradient-at-zero", rank=1)
    assert "reduce_scatter" in [stop["text"] for stop in found["path"]]


@pytest.mark.parametrize("mode", ["native", "python"])
def test_tensor_parallel_shards_are_watched(mode):
    path, report = job(
        """
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = nn.Linear(6, 4), nn.Linear(4, 2)
                self.up.bias.data = torch.tensor([9.0, 9, 9, -9])
            def forward(self, x):
                return self.down(self.up(x).log())  # born
        def work(rank):
            plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
            model = parallelize_module(Block(), dist.device_mesh.init_device_mesh("cpu", (2,)), plan)
            train(model, lambda y, step: y.sum(), steps=1)
    """,
        modes=(mode,),
    )
    found = assert_blamed(report, path, op="log", phase="forward", rank=1, ranks=[1])
    assert (found["spread"]["op"], found["spread"]["ranks"]) == ("all_reduce", [0])


@pytest.mark.parametrize(
    "exchange",
    [
        "dist.all_reduce(x, async_op=True).wait(); y = x",
        "dist.broadcast(x, 1); y = x",
        "dist.reduce(x, 0); y = x",
        "dist.all_gather(list(y.chunk(2)), x[:2])",
        "dist.all_gather_into_tensor(y, x[:2])",
        "dist.gather(x[:2], None if rank else list(y.chunk(2)))",
        "dist.scatter(y[:2], list(x.chunk(2)) if rank else None, 1); y = y[:2]",
        "dist.all_to_all_single(y, x)",
        "dist.send(x, 0) if rank else dist.recv(y, 1)",
        "dist.send(x, 0) if rank else dist.recv(y)",
        "y = torch.distributed._functional_collectives.all_reduce(x, 'sum', dist.group.WORLD)",
        "y = torch.distributed._functional_collectives.all_gather_tensor(x, 0, dist.group.WORLD)",
        "y = torch.distributed._functional_collectives.reduce_scatter_tensor(x, 'sum', 0, dist.group.WORLD)",
    ],
)
def test_every_collective_is_an_edge(exchange):
    path, report = job(f"""
        def work(rank):
            dist.all_reduce(torch.ones(1))
            x = torch.tensor([1.0 - 2 * rank, 1, 1, 1]).log()  # born
            y = torch.full((4,), math.nan)
            {exchange}
            return y.tolist() if rank == 0 else None
    """)
    assert assert_blamed(report, path, cause="log-of-negative", rank=1)["spread"]["ranks"] == [0]


@pytest.mark.parametrize("mode", ["native", "python"])
def test_a_communication_hook_is_followed_into_its_callback(mode):
    path, report = job(
        """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
        def work(rank):
            model = parallel(Masked(), "ddp")
            model.register_comm_hook(None, fp16_compress_hook)
            train(model, lambda y, step: (y.sum() * (1 - rank)).abs().sqrt(), steps=1)  # born
        """,
        modes=(mode,),
    )
    assert_blamed(report, path, op="sqrt", phase="backward", rank=1)
    assert len(report["findings"]) == 1


def test_the_dry_run_of_a_pipeline_is_no_alarm():
    _, report = job("""
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        def work(rank):
            torch.use_deterministic_algorithms(True)  # fills the tensors of the dry run with NaN
            stage = PipelineStage(nn.Linear(4, 4), rank, 2, torch.device("cpu"))
            schedule = ScheduleGPipe(stage, 2, nn.MSELoss())
            schedule.step(target=torch.ones(2, 4)) if rank else schedule.step(torch.ones(2, 4))
    """)
    assert_quiet(report)


def test_a_value_is_followed_down_a_pipeline():
    path, report = job(
        """
        def work(rank):
            x = torch.zeros(3)
            dist.recv(x, rank + 1) if rank < 3 else x.reciprocal_()  # born
            dist.send(x * 2, rank - 1) if rank else print((x - x).sum().item())
        """,
        4,
    )
    found = assert_blamed(report, path, op="reciprocal", rank=3)
    assert (found["spread"]["op"], found["spread"]["ranks"]) == ("send", [0, 1, 2])


def test_markers_masks_and_silenced_values_stay_harmless_on_other_ranks():
    _, report = job("""
        def work(rank):
            silenced = -torch.ones(2)
            silenced.sqrt_()  # whynan: ignore
            for sent in torch.tensor([1.0, math.nan]), torch.tensor([0.0, math.inf]), silenced:
                for _ in range(150):
                    received = sent if rank else torch.zeros(2)
                    dist.broadcast(received, 1)
                    received.tolist()
    """)
    assert_quiet(report)


def test_the_rank_that_turns_a_received_mask_into_nan_is_blamed():
    path, report = job("""
        def work(rank):
            mask = torch.tensor([0.0, -math.inf]) if rank else torch.zeros(2)
            dist.broadcast(mask, 1)
            if rank == 0:
                weighted = mask * torch.zeros(2)  # born
                print(weighted.sum().item())
    """)
    assert_blamed(report, path, op="mul", cause="mask-turned-nan", rank=0)


def test_a_sum_that_overflows_is_blamed_on_the_collective():
    path, report = job("""
        def work(rank):
            x = torch.full((4,), 40000.0, dtype=torch.float16)
            dist.all_reduce(x)  # born
            print(x.tolist())
    """)
    assert_blamed(report, path, op="all_reduce", cause="overflow", ranks=[0, 1])


def test_a_loss_scaler_pardons_an_overflow_on_every_rank():
    _, report = job("""
        def work(rank):
            model = parallel(nn.Linear(6, 2), "ddp")
            opt, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu", 1024.0)
            for step in range(5):
                opt.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = model(torch.ones(2, 6)).float().mean() * (1e3 if (rank, step) == (1, 2) else 1)
                scaler.scale(loss).backward()
                scaler.step(opt)
                scaler.update()
            return scaler.get_scale()
    """)
    assert_quiet(report)
    assert Path("result-native-0").read_text() == "512.0"


def test_a_missing_rank_is_named():
    path, _ = job(
        """
        def work(rank):
            def loss_of(y, step):
                return (y.square().sum() * (1 - 2 * (rank == 2))).sqrt()  # born
            train(parallel(Masked(), "ddp"), loss_of, steps=1)
        """,
        3,
    )
    shutil.copytree("trace/2", "copy")
    partial = reporting("explain", "trace/0", "trace/2", "copy")
    assert_blamed(partial.report, path, op="sqrt", rank=2)
    assert partial.report["ranks"]["missing"] == [1] and "rank 1: no trace" in partial.stdout
    assert "by all_reduce" in partial.stdout and "to rank 0\n" in partial.stdout

    receivers = reporting("explain", "trace/0", "trace/1").report
    assert (receivers["verdict"], receivers["ranks"]["missing"]) == ("fault", [2])
    assert [found["cause"] for found in receivers["findings"]] == ["received-from-another-rank"]


def test_a_missing_rank_leaves_a_job_unchecked():
    job("def work(rank): dist.all_reduce(torch.ones(2))")
    outcome = reporting("explain", "trace/1")
    assert (outcome.status, outcome.report["verdict"]) == (2, "unchecked")


LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize(("path", "label"), labels("zoo", "torch.distributed"))
def test_spawned_ranks_by_command(path, label):
    outcome = run(path, env=LOOPBACK)
    assert_as_labelled(outcome.report, path, label)
    assert (outcome.report["findings"][0]["rank"], outcome.report["cut_short"]) == (1, None)


def test_a_rank_is_not_left_in_the_environment():
    path = script("""
        import os, whynan, torch.distributed as dist
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        before = dict(os.environ)
        with whynan.watch():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        print([name for name in os.environ if name.startswith("WHYNAN") and name not in before])
        """)
    assert watch(path, None, framework="distributed")["stdout"] == "[]\n"


def test_a_killed_rank_loses_no_other_ranks_trace():
    path = script("""
        import os, time, torch.distributed as dist
        dist.init_process_group("gloo")
        for step in range(5):
            dist.all_reduce(torch.ones(2))
        dist.barrier()
        os.kill(os.getpid(), 9) if dist.get_rank() == 2 else time.sleep(400)
    """)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--local-addr=127.0.0.1"]
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    outcome = run("--out", "trace", "--", *torchrun, *rendezvous, path, env=LOOPBACK)
    assert outcome.status == 1 and outcome.report["findings"] == []
    assert outcome.report["ranks"] == {"count": 4, "missing": [], "killed": [2], "terminated": [0, 1, 3]}
    assert "rank 2 was killed" in outcome.stderr
    assert outcome.report["ops"] >= 3 * 2 * 5


def test_two_machines_share_one_folder():
    path = script("""
        import sys, pathlib, torch.distributed as dist
        rank = int(sys.argv[1])
        dist.init_process_group("gloo", pathlib.Path("store").absolute().as_uri(), world_size=2, rank=rank)
        total = torch.zeros(2) / (1 - rank)  # born
        dist.all_reduce(total)
        print(total.tolist() if rank == 0 else "")
        dist.barrier()
    """)
    machines = [
        subprocess.Popen([WHYNAN, "run", "--join", "--out", "trace", path, rank], env=os.environ | LOOPBACK)
        for rank in "01"
    ]
    statuses = [machine.wait(TIMEOUT) for machine in machines]
    assert statuses[0] == 1
    report = reporting("explain", "trace").report
    assert_blamed(report, path, op="div", rank=1)
    assert (report["ignored"], report["cut_short"]) == ([], None)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_nan_in_a_batch_has_its_row_and_column(method):
    path = script(f"""
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 16
            def __getitem__(self, index):
                row = np.frombuffer(bytes([0] * 8 + [255 * (index == 11)] * 4), np.float32)
                return torch.from_numpy(row.copy())  # born
        if __name__ == "__main__":
            model = nn.Linear(3, 1)
            opt = torch.optim.SGD(model.parameters(), lr=0.1)
            rows = torch.utils.data.DataLoader(Rows(), 4, num_workers=2, multiprocessing_context={method!r})
            for x in rows:
                model(x).sum().backward()
                opt.step()
    """)
    outcome = run(path)
    found = assert_blamed(outcome.report, path, op="input", phase="input", step=2, cause="nan-in-input")
    assert found["birth"]["index"] == [3, 2]
    assert "row 3, column 2" in found["explanation"]
