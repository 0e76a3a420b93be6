"""The `whynan inspect` command."""

import ast
import itertools
import os
import pty
import re
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from harness import REFERENCE, TESTS, WHYNAN, command, reporting

import whynan
from whynan import tfdbg

V1 = REFERENCE / "dump_v1"
pytestmark = pytest.mark.xdist_group("inspect")


def inspect(path, *commands):
    return command("inspect", path, *itertools.chain.from_iterable(("-c", line) for line in commands))


def shown(path, *commands):
    outcome = inspect(path, *commands)
    assert outcome.status == 0, outcome.stderr
    return outcome.stdout


def dump_of(**arrays):
    for name, array in arrays.items():
        tfdbg.identity(array, tensor_name=f"{name}:0", debug_urls=["file://dump"])
    return "dump"


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trace")
    shutil.copy(TESTS.parent / "examples" / "train.py", folder)
    assert command("run", "train.py", cwd=folder).status == 1
    return folder / "whynan-runs"


def test_tensors_are_listed_with_their_health():
    heading, *rows, count = shown(V1, "lt -f has_inf_or_nan -n quot --step 7").splitlines()
    assert count == "2 tensors" and heading.endswith("health")
    for row, debug_op in zip(rows, ["DebugIdentity", "DebugNumericSummary"], strict=True):
        assert (
            " ".join(row.split()[3:]) == f"loop/quotient:0 RealDiv {debug_op} float32[3] NaN×1 -inf×1 +inf×1"
        )
    assert shown(V1, "lt --step 8", "list_tensors -t RealDiv -x ^loop") == "0 tensors\n" * 2


def test_a_long_listing_is_capped_and_can_be_continued():
    first = shown(V1, "lt").splitlines()
    assert first[-1] == "100 of 154 tensors shown; --limit 0 shows all, and --from 100 the next"
    rest = shown(V1, "lt --from 100").splitlines()
    assert [row.split()[0] for row in first[1:-1] + rest[1:-1]] == [f"#{n}" for n in range(154)]
    assert len(shown(V1, "lt --limit 0").splitlines()) == 156


@pytest.mark.parametrize("mode", ["NO_TENSOR", "SHAPE"])
def test_unknown_health_is_never_finite(mode):
    text = shown(REFERENCE / f"dump_v2_{mode}", "lt -n log_p", "lt -f has_nan -n step/log_p$", "li log_p")
    assert "finite" not in text and "3 other tensors could not be judged by has_nan" in text


def test_bad_elements_are_marked():
    assert shown(V1, "pt loop/quotient:0 -n -1").splitlines()[2:] == [
        "[*+inf*,  *NaN*, *-inf*]",
        "bad elements: [0] +inf, [1] NaN, [2] -inf",
    ]


def test_slices_are_numpys():
    array = np.arange(60).reshape(3, 4, 5)
    bounds = "", "0", "2", "-1", "-9", "9"
    slices = [f"1, {a}:{b}:{step}, -2" for a in bounds for b in bounds for step in ("", "2", "-1", "-3")]
    slices += ["...", "..., 1", "0, ..., ::-2", "-1", "1,", "2, 3, 4", ":, 1:3", f"::{2**63 - 1}"]
    parts = shown(dump_of(x=array), *(f"pt x[{text}]" for text in slices)).split("#0")[1:]
    for text, part in zip(slices, parts, strict=True):
        assert ast.literal_eval(part.split("\n", 3)[3]) == eval(f"array[{text}]").tolist(), text


def test_a_long_tensor_is_abridged_and_its_bad_elements_are_still_found():
    array = np.zeros((200, 300), np.float32)
    array[77, 123] = np.nan
    dump = dump_of(x=array, deep=np.zeros((2,) * 16))
    text = shown(dump, "pt x")
    assert len(text.splitlines()) < 15 and "abridged" in text and text.endswith("[77, 123] NaN\n")
    assert shown(dump, "pt x[77, 200:100:-7]").endswith("bad elements: [77, 123] NaN\n")
    assert shown(dump, "pt x --all").count("0,") > 59_000
    assert len(shown(dump, "pt deep")) < 40_000


def test_each_kind_of_element_is_exact():
    arrays = {
        "[0.1]": np.float32([0.1]),
        "[0.30000000000000004]": np.float64([0.1 + 0.2]),
        "[1.5]": np.array([1.5], ml_dtypes.bfloat16),
        "[-9007199254740993]": np.int64([-(2**53) - 1]),
        "[18446744073709551615]": np.uint64([2**64 - 1]),
        "[ true, false]": np.array([True, False]),
        "[*1-infj*]": np.complex64([complex(1, -np.inf)]),
        r'["a\x1b\"\xff"]': np.array([b'a\x1b"\xff'], object),
        "[]": np.zeros((4, 0)),
    }
    dump = dump_of(**{f"x{index}": array for index, array in enumerate(arrays.values())})
    parts = shown(dump, *(f"pt x{index}" for index in range(len(arrays)))).split("#")[1:]
    assert [part.splitlines()[2] for part in parts] == list(arrays)


def test_trees_end_on_loops_and_at_their_depth():
    text = shown(V1, "li -r -c total")
    assert "__copy" not in text and "__dbg" not in text and "^loop/Merge" in text
    assert re.search(r"loop/Switch_1:1 .*\(expanded elsewhere\)", text)
    rows = shown(V1, "lo -r -d 2 w").splitlines()
    assert [row.split("  [")[0] for row in rows] == ["w", "  w/read", "    layer_1/scaled"]
    assert rows[-1].endswith("...")


def test_a_v2_dump_brings_its_source():
    dump = REFERENCE / "dump_v2_FULL_HEALTH"
    assert re.search(r"own +/example/train.py", shown(dump, "ls"))
    lines = shown(dump, "ps train.py -b 15 --limit 1 --step 1 -m 0").splitlines()
    assert "tf.math.log(p" in lines[1] and "-b 16 goes on" in lines[-1]
    assert re.search(r"> train_step/log_p .* -inf×1", lines[2])


def test_a_torch_trace(trace):
    first = whynan.load(trace).tensors(filter="has_inf_or_nan", limit=1)[0]
    step = reporting("explain", trace).report["findings"][0]["step"]
    assert (first.node, first.step) == ("head/sqrt_backward/div", step)
    assert shown(trace, f"li #{first.number}") == shown(trace, f"li {first.node} --step {step}")
    assert re.search(r"head/sqrt_backward/div:0 +train.py:10 .* [+-]inf×1", shown(trace, "lt -f has_inf"))
    rows = shown(trace, "li head/sqrt -d 3 --step 16").splitlines()
    assert [row.split()[0] for row in rows] == ["head/sqrt", "head/sum:0", "head/pow:0", "head/sub:0"]
    assert "head/sqrt " in shown(trace, "lo head/sum")
    assert "in forward  dist = torch.sqrt(squared)" in shown(trace, "ni head/sqrt")
    assert "steps 0 to " in shown(trace, "info")


def test_a_trace_says_that_it_has_no_values(trace):
    assert shown(trace, "pt head/sqrt --step 3").endswith("and no elements\n")
    outcome = inspect(trace, "pt head/sqrt[0] --step 3")
    assert outcome.status == 2 and "no elements" in outcome.stderr
    with pytest.raises(ValueError, match="no elements"):
        whynan.load(trace).values("head/sqrt")


def test_a_changed_source_file_is_not_shown(trace):
    def listing():
        text = shown(trace, "ps train.py")
        assert re.search(r"10 +dist = torch.sqrt\(squared\)\n +> head/sqrt  ", text)
        return text

    assert "import torch" in listing()
    source = trace.parent / "train.py"
    source.write_text("# moved down\n" + source.read_text())
    assert "import torch" not in listing()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dance", 'no command is named "dance"'),
        ("lt --nope", "--nope"),
        ("lt -n (", 'bad regex "(": missing )'),
        ("lt -f odd", 'no filter is named "odd"'),
        ("lt --limit -1", "--limit"),
        ("pt", "tensor is required"),
        ("pt nobody", 'no node is named "nobody"'),
        ("pt total:x", "Failed to parse tensor name"),
        ("pt loop/quotient", "has 3 records"),
        ("pt loop/quotient -n 3", "-n 0 to 2"),
        ("pt #154", "no tensor #154"),
        ("pt w[3]", "index 3 is outside an axis of size 3"),
        ("pt w[0, 0]", "too many indices"),
        ("pt w[::0]", "step cannot be 0"),
        ("pt w[a]", '"a" is not an integer'),
        ("pt w[0", "] is missing"),
        ("li total -d 0", "--depth"),
        ("ls", "holds no stacks"),
    ],
)
def test_a_failing_command_names_its_cause_and_ends_the_rest(line, message):
    outcome = inspect(V1, line, "info")
    assert outcome.status == 2 and message in outcome.stderr and "nodes and" not in outcome.stdout


def test_the_prompt_goes_on_after_a_failure():
    outcome = command("inspect", V1, input="pt nobody\n\nhelp\nhelp li\ninfo\nquit\ncheck\n")
    assert outcome.status == 0 and "nobody" in outcome.stderr and "154 tensors agrees" not in outcome.stdout
    assert all(part in outcome.stdout for part in ("print_source", "--recursive", "31 nodes and 154 tensors"))


def test_a_terminal_gets_a_prompt_and_colour():
    ours, theirs = pty.openpty()
    os.write(ours, b"pt total\nexit\n")
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    subprocess.run([WHYNAN, "inspect", V1], env=environment, check=True, timeout=60, **streams)
    text = b""
    while text.count(b"whynan> ") < 2:
        text += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert b"\x1b[1;31m*NaN*" in text


def test_names_cannot_drive_the_terminal():
    outcome = inspect(dump_of(**{"a\x1b[2Jb": np.ones(1)}), "lt", "ln", "pt #0", "ni \x1b")
    assert outcome.stdout.count("a\\x1b[2Jb") == 3 and "\x1b" not in outcome.stdout + outcome.stderr


def test_a_cut_tensor_is_unknown_and_named():
    file = next(Path(dump_of(x=np.ones(50))).glob("*/x_0_*"))
    file.write_bytes(file.read_bytes()[:-20])
    listing, printing = inspect("dump", "lt"), inspect("dump", "pt x")
    assert listing.status == 0 and "unknown (damaged)" in listing.stdout
    assert printing.status == 2 and file.name in listing.stderr and file.name in printing.stderr


@pytest.mark.parametrize("suffix", [".graph_execution_traces", ".events"])
def test_a_cut_stream_is_read_up_to_the_cut(suffix, trace):
    shutil.copytree(trace / "0001" if suffix == ".events" else REFERENCE / "dump_v2_FULL_HEALTH", "cut")
    whole = whynan.load("cut").tensors()
    file = next(Path("cut").glob(f"*{suffix}"))
    file.write_bytes(file.read_bytes()[:-20])
    assert 0 < len(whynan.load("cut").tensors()) < len(whole)
    outcome = inspect("cut", "info", "info")
    assert outcome.status == 0 and outcome.stderr.count(f"{file.name} from byte") == 1


def test_a_wrong_path_is_refused():
    outcome = inspect(TESTS, "lt")
    assert outcome.status == 2 and "no tfdbg dump" in outcome.stderr
