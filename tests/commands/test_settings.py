"""Settings from flags, from arguments and from pyproject.toml."""

import re
from pathlib import Path

import pytest
from harness import command
from whynan._watch import _as_text

import whynan

TABLE = """\
[project]
name = "café"

[tool.whynan]
level = "full"
max-trace-size = "500MB"
stop-on-fault = true
steps = [7, "100-200"]
modules = ["encoder", "*.attn"]
skip-modules = "encoder.norm"
"""
ENTRY = "[[tool.whynan.libraries]]\nrole = 'loader'\npackage = 'lab'\n"
CHOSEN = {
    "LEVEL": "full",
    "MAX_TRACE_SIZE": "500MB",
    "STOP_ON_FAULT": "true",
    "STEPS": "7,100-200",
    "MODULES": "encoder,*.attn",
    "SKIP_MODULES": "encoder.norm",
}


def project(text):
    Path("pyproject.toml").write_bytes(text if isinstance(text, bytes) else text.encode())


def chosen(*flags, **options):
    """What the program's processes are told."""
    outcome = command("run", *flags, "--", "env", **options)
    assert "WHYNAN_TRACE=" in outcome.stdout, outcome.stderr
    return dict(re.findall(rf"^WHYNAN_({'|'.join(CHOSEN)})=(.*)$", outcome.stdout, re.MULTILINE))


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(" = ", "\t=   ").replace("[tool.whynan]", '  [ tool . "whynan" ]  # ours').rstrip(),
        TABLE.replace('"', "'").replace(", ", ",\n  "),
        "[tool]\n" + "".join(f"whynan.{line}\n" for line in TABLE.splitlines()[4:]),
    ],
    ids=["plain", "windows", "spaced", "wrapped", "dotted"],
)
def test_the_table_is_read_however_it_is_saved(text):
    project(text)
    assert chosen() == CHOSEN


def test_a_flag_beats_the_file():
    project(TABLE)
    flags = ["--level=ops", "--no-stop-on-fault", "--steps", "3", "--steps", "5-", "--modules", ""]
    changed = {"LEVEL": "ops", "STOP_ON_FAULT": "false", "STEPS": "3,5-", "MODULES": ""}
    assert chosen(*flags) == {**CHOSEN, **changed}


def test_only_the_nearest_file_counts():
    project(TABLE)
    Path("a/b").mkdir(parents=True)
    assert chosen(cwd="a/b") == CHOSEN
    Path("a/pyproject.toml").touch()
    assert chosen(cwd="a/b", env={"WHYNAN_STEPS": "1"}) == {}


@pytest.mark.parametrize(
    "text",
    [
        b"[project\nname = \xff",
        "[tool.poetry.dependencies]\nwhynan = {version = '1'}\nbroken",
        "# [tool.whynan]\n[tool.whynan-extras]\nbroken",
        "tool = 3",
    ],
)
def test_a_file_without_the_table_never_stops_a_run(text):
    project(text)
    assert chosen() == {}


@pytest.mark.parametrize(
    "text, message",
    [
        (
            "[tool.whynan]\nstop_on_fault = true",
            ":2: tool.whynan.stop_on_fault: no such key; the keys are level,",
        ),
        (
            "[tool.whynan]\nlevel = 'most'",
            ":2: tool.whynan.level: 'most' is not sentinel, ops, full or shadow",
        ),
        ("[tool.whynan]\nstop-on-fault = 'no'", ":2: tool.whynan.stop-on-fault: it must be true or false"),
        ("[tool.whynan]\nmax-trace-size = -1", ":2: tool.whynan.max-trace-size: '-1' is not a size"),
        ("[tool.whynan]\nsteps = ['9-3']", ":2: tool.whynan.steps: '9-3' ends before it begins"),
        ("[tool.whynan]\nsteps = []", ":2: tool.whynan.steps: no step is given"),
        ("[tool.whynan]\nmodules = [0]", ":2: tool.whynan.modules: it must be a string or a list of strings"),
        ("[tool.whynan.libraries]", ":1: tool.whynan.libraries: it must be a list of tables"),
        (
            ENTRY + ENTRY.replace("loader", "lauder"),
            ":1: tool.whynan.libraries: entry 2: there is no role 'lauder'",
        ),
        (ENTRY + "function = 'f'", ":1: tool.whynan.libraries: entry 1: no such key 'function'"),
        (ENTRY + "files = []", ":1: tool.whynan.libraries: entry 1: files is an empty list"),
        (ENTRY + "functions = 'A.f'", ":1: tool.whynan.libraries: entry 1: functions: 'A.f' is not a name"),
        (ENTRY.replace("lab", "my-lab"), ":1: tool.whynan.libraries: entry 1: package: 'my-lab' is not"),
        ("[[tool.whynan]]", ":1: tool.whynan: it must be a table"),
        ("\ufeff[tool.whynan]\r\nsteps = 1-5\r\n", ":2: not valid TOML"),
        ("[project]\r[tool.whynan]\r", ":1: not valid TOML"),
        ("[tool.whynan\nlevel = 'ops'", ":1: not valid TOML"),
        ("[tool]\nwhynan.level = ops", ":2: not valid TOML"),
        ("[tool.whynan]".encode("utf-16"), ":1: not valid TOML"),
        pytest.param("[tool.whynan]\n" + "#\n" * 2**20, ": larger than 1 MiB", id="large"),
    ],
)
def test_a_bad_table_is_named_with_its_line_and_cause(text, message):
    project(text)
    message = f"{Path('pyproject.toml').resolve()}{message}"
    outcome = command("run", "--", "echo", "ran")
    assert (outcome.status, outcome.stdout) == (2, "")
    assert message in outcome.stderr
    with pytest.raises(ValueError, match=re.escape(message)), whynan.watch():
        pass
    assert not Path("whynan-runs").exists()


@pytest.mark.parametrize("flag, value", [("--steps", "1..5"), ("--max-trace-size", "big")])
def test_a_bad_flag_is_named(flag, value):
    outcome = command("run", flag, value, "--", "true")
    assert outcome.status == 2
    assert f"{flag}: '{value}' is not" in outcome.stderr


@pytest.mark.parametrize(
    "name, value",
    [("steps", range(0)), ("steps", -1), ("steps", 1.5), ("max_trace_size", "1X"), ("modules", [object()])],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name}: "), whynan.watch(**{name: value}):
        pass


def test_ranges_of_python_keep_their_meaning():
    assert (
        _as_text([3, range(10, 20), range(0, 100, 25), range(9, 0, -4), "500-"])
        == "3,10-19,0-75/25,1-9/4,500-"
    )
