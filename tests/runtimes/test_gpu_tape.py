"""The default level on a GPU: ops go to a tape, and a replay gives the CPU's finding."""

from pathlib import Path

import pytest
from harness import PRELUDE, TESTS, assert_blamed, has_real_gpu, on_gpu, run, script, watch

simulated = pytest.mark.skipif(has_real_gpu(), reason="only the simulated GPU counts and stalls")

LOOP = """
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).to(DEVICE)
    model.register_buffer("level", torch.ones(2, device=DEVICE))
    optimizer, kept = torch.optim.AdamW(model.parameters()), []
    for step in range(30):
        out = model(torch.randn(8, 6).to(DEVICE))
        sign = torch.full((2,), -1.0 if step == 20 else 1.0, device=DEVICE)
        loss = out.square().mean()
        {}  # born
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print([value.tolist() for value in kept])
"""
# Each is born in step 20, which is not sampled.
FAULTS = {
    "in the loss": "loss = loss + sign.log().sum()",
    "in a gradient": "loss = loss + (out * 0 + sign + 1).sqrt().sum()",
    "in an index": "loss = loss + out[:, sign.log().argmax()].sum()",
    "in a cast": "kept.append(sign.sqrt().long())",
    "in a wrong zero": "loss = loss + (sign * 1e30 / (1e10 * (2 - sign)).pow(3.75)).sum() * 1e-9",
    "in a norm": "loss = loss + nn.functional.layer_norm((out.detach() * 1e11 ** (1 - sign)), [2]).sum()",
    "in a value that is read ten steps later": "kept.append(sign.sqrt() * 2)",
    "in a buffer": "model.level.mul_(sign.sqrt())",
}


def on(device, body):
    return script(body, prelude=f"{PRELUDE.strip()}; DEVICE = {device!r}\n")


def essence_of(finding):
    keys = ["severity", "cause", "op", "phase", "step", "name", "explanation", "fix", "harm", "evidence"]
    return {key: finding[key] for key in keys}


@pytest.mark.parametrize("case", FAULTS)
def test_a_late_fault_has_the_finding_and_the_reproducer_of_the_cpu(case):
    body = LOOP.format(FAULTS[case])
    expected = essence_of(watch(on("cpu", body))["findings"][0])
    path = on("cuda", body)
    finding = assert_blamed(watch(path, "gpu"), path, step=20)
    assert essence_of(finding) == expected
    assert Path(finding["reproducer"]).name == "repro.py"


def test_a_replay_draws_the_same_numbers_and_leaves_the_programs_alone():
    path = on(
        "cuda",
        """
        weight = torch.ones(64, device=DEVICE, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0)
        for step in range(12):
            kept = nn.functional.dropout(weight, 0.5 if step == 9 else 1e-9)
            kept.sqrt().sum().backward()  # born
            print(int((kept == 0).sum()), torch.rand(2, device=DEVICE).tolist(), torch.rand(2).tolist())
            optimizer.step()
            optimizer.zero_grad()
        """,
    )
    report = watch(path, "gpu")
    finding = assert_blamed(report, path, op="sqrt", step=9)
    assert finding["birth"]["count"] == int(report["stdout"].splitlines()[9].split()[0])
    assert report["stdout"] == watch(path, "gpu unwatched")["stdout"]


def test_a_large_tensor_is_copied_only_if_it_is_not_finite():
    path = on(
        "cuda",
        """
        x = torch.ones(1 << 21, device=DEVICE) * 2
        x[1234567] = -1
        print(x.log().sum().item())  # born
        """,
    )
    finding = assert_blamed(watch(path, "gpu"), path, op="log", evidence="observed")
    assert (finding["birth"]["index"], finding["birth"]["operands"]) == ([1234567], [-1])


@pytest.mark.parametrize("level", ["ops", "full"])
def test_an_overflow_inside_the_norm_of_a_large_tensor(level):
    body = """
        x = torch.randn(1 << 12, 512).to(DEVICE)
        x[7, 3] = 1e25
        print(nn.functional.layer_norm(x, [512]).sum().item())  # born
        """
    path = on("cuda", body)
    assert_blamed(watch(path, "gpu", level=level), path, op="layer_norm", cause="absorbed-overflow")


@pytest.mark.parametrize("elements", [1 << 14, 9 << 20], ids=["saved", "too large to save"])
def test_a_batch_that_is_changed_in_place_and_decides_an_index(elements):
    body = f"""
        x = (torch.arange({elements}.0) - 1).to(DEVICE)
        x.sqrt_()  # born
        print(x.argmax().item())
        """
    path = on("cuda", body)
    assert_blamed(watch(path, "gpu"), path, op="sqrt")


def test_a_replay_does_not_advance_an_index_twice():
    body = """
        table, rows = torch.ones(3, device=DEVICE), torch.zeros(1 << 12, dtype=torch.int64).to(DEVICE)
        picked = table.index_select(0, rows.add_(2))
        print((-picked).log().sum().item())  # born
        """
    path = on("cuda", body)
    assert_blamed(watch(path, "gpu"), path, op="log", evidence="observed")


def test_an_overflow_on_the_host_that_divides_on_the_gpu():
    body = """
        norm = torch.tensor(1e20).square()  # born
        print((torch.full((2,), 1e30, device=DEVICE) / norm).tolist())
        """
    path = on("cuda", body)
    assert_blamed(watch(path, "gpu"), path, cause="absorbed-overflow")


def test_a_model_that_is_dropped_frees_its_memory_for_the_next():
    body = """
        weight = torch.ones(20 << 20).to(DEVICE)
        weight.sum()
        del weight
        weight = torch.ones(20 << 20).to(DEVICE)
        print(torch.cuda.max_memory_allocated() >> 20)
        """
    assert int(watch(on("cuda", body), "gpu")["stdout"]) < 100


def test_workers_that_are_forked_between_steps_leave_the_gpu_alone():
    body = """
        model = nn.Linear(2, 1).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(2):
            for batch in torch.utils.data.DataLoader(torch.ones(5, 2), num_workers=1):
                optimizer.zero_grad()
                model(batch.to(DEVICE)).sum().backward()
                optimizer.step()
        """
    report = watch(on("cuda", body), "gpu")
    assert (report["verdict"], report["unwatched"]) == ("healthy", [])


def test_a_birth_in_an_op_on_lists_has_a_reproducer():
    body = """
        weights = [torch.ones(size, device=DEVICE, requires_grad=True) for size in (2, 3)]
        (weights[0].sum() + weights[1].sum() * 1e25).backward()
        torch.optim.Adam(weights, foreach=True).step()  # born
        """
    path = on("cuda", body)
    finding = assert_blamed(watch(path, "gpu"), path, op="addcmul")
    assert watch(finding["reproducer"], None, may_fail=True)["error"].endswith("SystemExit: 0\n")


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ("group['weight_decay'] = math.nan", "fault"),
        ("optimizer.state[weight]['exp_avg_sq'].neg_()", "unchecked"),
    ],
)
def test_the_last_update_of_an_optimizer_that_is_gone(change, verdict):
    body = f"""
        import gc
        weight = torch.ones(2, device=DEVICE, requires_grad=True)
        def train():
            optimizer = torch.optim.AdamW([weight])
            for step in range(7):
                weight.sum().backward()
                for group in optimizer.param_groups * (step == 6):
                    {change}
                optimizer.step()
                optimizer.zero_grad()
        train()
        gc.collect()
        """
    assert watch(on("cuda", body), "gpu")["verdict"] == verdict


GRAPHED_STEP = """
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    x, sign = torch.randn(8, 4).to(DEVICE), torch.ones(2, device=DEVICE)

    def train():
        out = model(x)
        loss = {}  # born
        loss.backward()
        optimizer.step()
        return loss.detach()

    train()
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = train()
    for step in range(1, 9):
        sign.fill_(-1 if step == {} else 1)
        graph.replay()
    print([weight.sum().nan_to_num().item() for weight in model.parameters()])
"""
IN_A_GRAPH = {
    "log": ("(out * sign.log()).sum()", {"op": "log", "phase": "forward"}),
    "slope": ("(out.abs() * (sign + 1)).sqrt().sum()", {"op": "sqrt", "phase": "backward"}),
    "index": ("(out * sign.sqrt().argmax()).sum() + out.sum()", {"op": "sqrt", "phase": "forward"}),
}


@pytest.mark.parametrize("case", IN_A_GRAPH)
def test_a_fault_in_a_cuda_graph_is_traced_to_its_op(case):
    loss, fields = IN_A_GRAPH[case]
    path = on("cuda", GRAPHED_STEP.format(loss, 6))
    report = watch(path, "gpu")
    assert_blamed(report, path, step=6, evidence="observed", **fields)
    assert report["stdout"] == watch(path, "gpu unwatched")["stdout"]


def test_a_healthy_cuda_graph_is_healthy():
    path = on("cuda", GRAPHED_STEP.format(IN_A_GRAPH["slope"][0], None))
    report = watch(path, "gpu")
    assert (report["verdict"], report["steps"], report["unwatched"]) == ("healthy", 9, [])
    assert report["stdout"] == watch(path, "gpu unwatched")["stdout"]


def test_what_another_thread_runs_during_a_capture_is_no_part_of_the_graph():
    body = """
        import threading
        x, side, kept = torch.ones(2, device=DEVICE), torch.cuda.Stream(), []
        def load():
            with torch.cuda.stream(side):
                kept.append((-x).log())  # born
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            y = x * 2
            (loader := threading.Thread(target=load)).start()
            loader.join()
        torch.cuda.synchronize()
        print(kept[0].tolist())
        """
    path = on("cuda", body)
    assert_blamed(watch(path, "gpu"), path, op="log")


@pytest.mark.parametrize(("sign", "verdict"), [(1, "healthy"), (-1, "fault")])
def test_the_cuda_graphs_of_the_compiler(sign, verdict):
    body = f"""
        root = torch.compile(lambda x: (x * 2).sqrt(), backend="cudagraphs")
        for turn in range(6):
            print(root(torch.full((4,), {sign}.0 if turn == 5 else 1.0, device=DEVICE)).sum().item())
        """
    report = watch(on("cuda", body), "gpu")
    assert (report["verdict"], report["unwatched"]) == (verdict, [])
    assert [finding["op"] for finding in report["findings"]] == ["sqrt"][: sign < 0]


def test_compiled_code_in_a_graph_of_the_programs_own_is_unchecked():
    body = """
        double, x = torch.compile(lambda x: x * 2, backend="aot_eager"), torch.ones(2, device=DEVICE)
        double(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            double(x)
        graph.replay()
        """
    assert watch(on("cuda", body), "gpu")["verdict"] == "unchecked"


def test_a_cuda_graph_with_an_op_that_cannot_be_run_again_is_unchecked():
    body = """
        @torch.library.custom_op("lab::fill", mutates_args=["x"])
        def fill(x: torch.Tensor) -> None:
            x.fill_(1)

        x = torch.zeros(2, device=DEVICE)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            fill(x)
        graph.replay()
        """
    assert watch(on("cuda", body), "gpu")["verdict"] == "unchecked"


@simulated
def test_launches_and_bytes_of_a_llama_under_trainer():
    lines = watch(TESTS.parent / "bench" / "gpu_counts.py", "gpu unwatched")["stdout"].splitlines()
    launches, scanned = (float(line.split()[-1]) for line in lines[-2:])
    assert 0 < launches <= 1 / 5
    assert 0 < scanned <= 0.15


# An update by hand is watched op by op, so its result is the last thing to arrive.
LAST_UPDATE = """
    import os, signal, time, simulated_gpu
    weight = torch.ones(2, device="cuda", requires_grad=True)
    for step in range(8):
        weight.sum().backward()
        simulated_gpu.stall(step == 7 and STALLS)
        with torch.no_grad():
            weight -= weight.grad / (7 - step)  # born
        weight.grad = None
"""


@simulated
def test_results_that_arrive_after_a_stall_count():
    path = script(LAST_UPDATE.replace("STALLS", "True") + "    time.sleep(0.5); simulated_gpu.stall(False)\n")
    assert_blamed(watch(path, "gpu"), path, op="div", step=7)


@simulated
def test_results_that_arrive_while_the_program_is_idle_outlive_its_end():
    ending = "    torch.cuda.synchronize(); time.sleep(3); os.kill(os.getpid(), signal.SIGTERM)\n"
    path = script(LAST_UPDATE.replace("STALLS", "False") + ending)
    assert_blamed(run(path, under=on_gpu()).report, path, op="div", step=7)
