"""`whynan run --pdb` and `whynan run -m`."""

from pathlib import Path

from harness import command, run, script

OPENED = "this is the frame of the birth"


def test_the_debugger_has_the_variables_of_the_birth():
    path = script("""
        def scores(x):
            mask = torch.full((2,), -math.inf)
            x = x - 3
            x = torch.log(x)
            return x + (torch.zeros(2) + mask).exp()
        weight = nn.Parameter(torch.tensor([5.0, 9.0]))
        optimizer = torch.optim.SGD([weight], 0.0)
        for step in range(9):
            (scores(weight - 4 * (step == 4)) ** 2).sum().backward()
            optimizer.step()
            print("stepped", step)
        """)
    lines = ["p x.tolist()", "p x.sqrt().sum().item()", "ll", "up", "p ('step', step)", "quit"]
    outcome = run("--pdb", path, input="\n".join(lines) + "\n")
    assert OPENED in outcome.stderr and "scores()\n-> x = torch.log(x)" in outcome.stdout
    assert "[-2.0, 2.0]" in outcome.stdout and "('step', 4)" in outcome.stdout
    assert "def scores(x):" in outcome.stdout
    assert "stepped 3" in outcome.stdout and "stepped 4" not in outcome.stdout
    # The NaN that was made at the prompt is none of them.
    assert (outcome.status, [finding["op"] for finding in outcome.report["findings"]]) == (1, ["log"])


def test_one_rank_opens_it_in_the_forward_frame_of_a_derivative():
    path = script("""
        import os, torch._dynamo, torch.distributed as dist
        def distance(model, x):
            squared = (model(x) ** 2).sum()
            return squared.sqrt()
        def work(rank):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            store = f"file://{os.getcwd()}/store"
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=3)
            model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2, bias=False))
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for step in range(4):
                distance(model, torch.full((1, 2), float(rank == 0 or step != 2))).backward()
                optimizer.step()
            dist.barrier()
            os.write(1, b"finished\\n")
        torch.multiprocessing.start_processes(work, (), 3, start_method="fork")
        """)
    outcome = run("--pdb", path, input="p ('squared', squared.item(), dist.get_rank() > 0)\ncontinue\n")
    assert outcome.stderr.count(OPENED) == 1 and outcome.stdout.count("-> return squared.sqrt()") == 1
    assert "('squared', 0.0, True)" in outcome.stdout
    assert (outcome.status, outcome.stdout.count("finished")) == (1, 3)


def test_a_module_gets_its_arguments_and_a_late_fault_its_debugger():
    Path("lab").mkdir()
    body = """
        import sys
        print(__name__, __package__, sys.argv[1:])
        def loss_of(weight):
            shifted = weight - 2
            return shifted.log().sum()
        loss_of(torch.ones(1, requires_grad=True)).backward()
        """
    script(body, "lab/train.py")
    outcome = run("--pdb", "-m", "lab.train", "--json", "-m", input="p shifted.tolist()\n")
    assert "__main__ lab ['--json', '-m']" in outcome.stdout
    assert OPENED in outcome.stderr and "[-1.0]" in outcome.stdout
    assert (outcome.status, outcome.report["verdict"]) == (1, "fault")


def test_a_module_that_is_not_named_or_not_there():
    assert command("run", "-m").status == 2
    missing = command("run", "-mno_such_module")
    assert missing.status != 0 and "No module named no_such_module" in missing.stderr
