"""The cap on a trace, runs that are still going or were killed, and `whynan runs`."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from harness import TIMEOUT, WHYNAN, assert_blamed, command, gaps, reporting, script, watch

STEPS = """
    torch.set_num_threads(1)
    w = nn.Parameter(torch.ones(4))
    optimizer = torch.optim.SGD([w], lr=1e-3)
    for step in range({steps}):
        x = torch.full((4,), {value})
        optimizer.zero_grad()
        (w * x.log()).sum().backward()  # born
        optimizer.step()
"""


def record(out, steps=1500, value="2.0", cap="256K"):
    path = script(STEPS.format(steps=steps, value=value))
    return path, watch(path, out=out, max_trace_size=cap)


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def test_a_late_fault_is_explained_within_the_cap():
    path, _ = record("trace", value="-1.0 if step == 1450 else 2.0")
    assert size_of("trace") <= 256 * 1024
    stored = reporting("explain", "trace").report
    assert_blamed(stored, path, op="log", step=1450)
    assert stored["steps"] == 1500 and stored["cut_short"] is None
    assert stored["ops"] > stored["thinned_events"] > stored["ops"] / 2 and not stored["running"]
    assert command("report", "trace", "-o", "page.html").status == 0
    assert "the fit of float16 in thinned events" in gaps(
        reporting("explain", "trace", "--as", "float16").report
    )


def test_thinned_steps_are_neither_equal_nor_different():
    record("whole", cap=0)
    record("thin")
    record("thinner", cap="128K")
    for pair in [("whole", "thin"), ("thin", "thinner")]:
        report = reporting("diff", *pair).report
        assert (report["verdict"], report["findings"]) == ("unchecked", []), report
        assert "in B, events that were thinned" in gaps(report) and "only in" not in report["summary"]
        assert report["ops"] > 200

    record("changed", value="3.0 if step >= 700 else 2.0")
    report = reporting("diff", "thin", "changed").report
    found = report["findings"][0]
    assert report["verdict"] == "fault" and 700 <= found["step"] < 900, report
    assert "may have parted earlier" in found["explanation"]


def test_a_sleeping_run_is_written_out_and_then_killed():
    body = f"""
    import json, os, signal, subprocess, time, whynan
    from pathlib import Path

    def explain():
        subprocess.run([{str(WHYNAN)!r}, "explain", "trace", "--json", "now.json"], capture_output=True)
        return json.loads(Path("now.json").read_text()) if Path("now.json").exists() else {{"steps": 0}}

    if (child := os.fork()) == 0:
        with whynan.watch(out="trace"):
            w = nn.Parameter(torch.ones(4))
            optimizer = torch.optim.SGD([w], lr=1e-3)
            for _ in range(7):
                w.sum().backward()
                optimizer.step()
            time.sleep({TIMEOUT})
    while (running := explain())["steps"] < 7:
        time.sleep(0.1)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    print(json.dumps([running, explain()]))
    """
    running, killed = json.loads(watch(script(body), None)["stdout"])
    assert (running["verdict"], running["cut_short"], running["running"]) == ("healthy", None, True)
    assert (killed["verdict"], killed["running"]) == ("unchecked", False)
    assert killed["steps"] == 7 and "did not finish" in killed["cut_short"]


def test_old_runs_are_listed_and_cleaned():
    assert "no runs" in command("runs").stdout
    record(None, steps=3)
    record(None, steps=4, value="-1.0")
    runs = Path("whynan-runs")
    record(None, steps=5)
    shutil.copytree(runs / "0003", "elsewhere")
    (runs / "link").symlink_to("../elsewhere")
    (runs / "diary").mkdir()
    (runs / "diary/monday.journal").write_text("not a trace, but long enough for a frame")
    (runs / "0001/notes.txt").write_text("mine")
    sleeper = [WHYNAN, "run", "--", "sh", "-c", "echo; read line # \x1b[31m"]
    with subprocess.Popen(
        sleeper, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as live:
        live.stdout.readline()
        listing = command("runs").stdout
        rows = [line.split() for line in listing.splitlines()[1:]]
        assert [(row[0], *row[3:6]) for row in rows] == [
            ("0001", "finished", "healthy", "3"),
            ("0002", "finished", "fault", "4"),
            ("0003", "finished", "healthy", "5"),
            ("0004", "running", "unchecked", "0"),
        ]
        assert "\x1b" not in listing
        assert "still going" in command("explain").stdout
        assert "still going" in command("report", "-o", "page.html").stderr
        assert command("runs", "--keep", "1").status == command("runs", "absent").status == 2
        assert "removed 0 runs" in command("runs", "--clean").stdout
        assert "removed 2 runs" in command("runs", "--clean", "--keep", "1").stdout
        assert "removed 1 run " in command("runs", "--clean", "--keep", "0").stdout
        assert sorted(os.listdir(runs)) == [".gitignore", "0001", "0004", "diary", "link"]
        assert os.listdir(runs / "0001") == ["notes.txt"]
        assert command("explain", "elsewhere").status == 0
        os.killpg(live.pid, signal.SIGKILL)
    assert "cut short" in command("runs").stdout
    command("runs", "--clean", "--keep", "0")
    assert not (runs / "0004").exists()
