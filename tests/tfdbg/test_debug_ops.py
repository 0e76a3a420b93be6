"""The debug and summary ops, against TensorFlow's recorded outputs."""

import json
import math
import os
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
import pytest
from harness import REFERENCE
from hypothesis import given, settings
from hypothesis import strategies as st

from whynan import summary, tfdbg

CASES = {case["name"]: case for case in json.loads((REFERENCE / "ops.json").read_text())["cases"]}
nan, inf = math.nan, math.inf
# Where TensorFlow is at fault: the right values, by slot.
CORRECTED = {
    "DebugNanCount/bool": {0: 0},
    "DebugNumericSummary/float16": {2: 3, 3: 1, 4: 2, 5: 2, 6: 2, 7: 2, 9: 4.171875, 12: 19},
    "DebugNumericSummary/bfloat16": {2: 3, 3: 1, 4: 3, 5: 2, 6: 1, 7: 2, 9: 7.125, 12: 14},
    "DebugNumericSummary/sum_overflow": {10: 1.65e308},
    "DebugNumericSummary/subnormal_float32": {4: 1, 5: 1, 6: 2, 8: -1.0005271035279194e-42},
    "DebugNumericSummary/subnormal_float64": {4: 1, 5: 1, 6: 2, 8: -5e-324},
    "DebugNumericSummaryV2/mode4_subnormal": {8: 1, 9: 1, 10: 2},
    "DebugNumericSummaryV2/mode4_count_saturates": {10: 2e7},
    "DebugNumericSummaryV2/mode3_count_saturates": {4: 2e7},
}


def array(stored):
    if "values_hex" in stored:
        return np.array([bytes.fromhex(item) for item in stored["values_hex"]], object).reshape(
            stored["shape"]
        )
    if "fill" in stored:
        return np.full(stored["shape"], float(stored["fill"]), stored["dtype"])
    return np.frombuffer(bytes.fromhex(stored["hex"]), stored["dtype"]).reshape(stored["shape"])


def run_case(case):
    attributes = dict(case["attrs"])
    if "tensor_debug_mode" in attributes:
        attributes["mode"] = attributes.pop("tensor_debug_mode")
    op = {
        "DebugNanCount": tfdbg.nan_count,
        "DebugNumericSummary": tfdbg.numeric_summary,
        "DebugNumericSummaryV2": tfdbg.numeric_summary_v2,
        "ScalarSummary": summary.scalar,
        "HistogramSummary": summary.histogram,
        "MergeSummary": lambda *inputs: summary.merge(inputs),
    }[case["op"]]
    return op(*map(array, case["inputs"]), **attributes)


@pytest.mark.parametrize("name", CASES)
def test_reference(name):
    case = CASES[name]
    if "error" in case and name not in CORRECTED:
        with pytest.raises(ValueError) as error:
            run_case(case)
        # TensorFlow ends a histogram's error with the op's name, and whynan with the tag.
        expected = case["error"]["message"].removesuffix("HistogramSummary").strip()
        assert case["error"].get("message_is_paraphrase") or expected in str(error.value)
        return
    found = run_case(case)
    if isinstance(found, bytes):
        assert found == array(case["output"]).item()
        return
    expected = array(case["output"]).copy() if "output" in case else found.copy()
    for slot, value in CORRECTED.get(name, {}).items():
        expected[slot] = value
    if case["op"] == "DebugNumericSummary":
        assert found[10:12] == pytest.approx(expected[10:12], rel=1e-8, nan_ok=True)
        expected[10:12] = found[10:12]
    np.testing.assert_array_equal(found, expected, strict=True)


def test_bounds():
    floats = np.float32([nan, nan, 0, 0, 0, -1, -3, 3, 7, -inf, -inf, *[inf] * 5, nan, nan])
    assert tfdbg.numeric_summary(floats, -1.2)[:12] == pytest.approx(
        [1, 18, 4, 3, 1, 3, 2, 5, -3, 7, 0.85714285714, 8.97959183673]
    )
    integers = np.int32([0, 0, -1, 3, 3, 7])
    assert tfdbg.numeric_summary(integers, -0.5, 3.6)[:12] == pytest.approx(
        [1, 6, 0, 1, 0, 2, 2, 1, -1, 7, 2, 7.33333333333]
    )


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(width=16), max_size=30), st.floats(-3, 3, width=16), st.floats(-3, 3, width=16))
def test_any_bounds_count_as_a_plain_loop_does(values, lower, upper):
    def slot(x):
        return 2 if math.isnan(x) else 3 if x <= lower else 7 if x >= upper else 5 + int(np.sign(x))

    expected = np.bincount([slot(x) for x in values] + [0], minlength=8)[2:]
    assert list(tfdbg.numeric_summary(np.float16(values)[::-1], lower, upper)[2:8]) == list(expected)


def test_uninitialised():
    tensor = tfdbg.Uninitialized("float32", (2,))
    np.testing.assert_array_equal(tfdbg.numeric_summary(tensor), [0] * 8 + [inf, -inf, nan, nan, 1, 1, 2])
    assert list(tfdbg.nan_count(tensor)) == [0]
    assert tfdbg.identity(tensor, "u", ["file://dump"]) is tensor
    assert tfdbg.read_v1("dump").tensors[0].value == tensor


def test_only_an_unhealthy_summary_is_published_when_muted():
    for name, values, bound in ("fine", [1.0], inf), ("bad", [inf], inf), ("beyond", [1.0], 0.5):
        assert (
            tfdbg.numeric_summary(
                values,
                upper_bound=bound,
                mute_if_healthy=True,
                tensor_name=name,
                debug_urls=["file://a", "file://b"],
            )[1]
            == 1
        )
    for folder in "ab":
        assert [tensor.node_name for tensor in tfdbg.read_v1(folder).tensors] == ["bad", "beyond"]


@pytest.mark.parametrize("op", [tfdbg.identity, tfdbg.nan_count, tfdbg.numeric_summary])
def test_a_gated_op_is_off_unless_it_has_a_file(op):
    assert op(np.ones(3), debug_urls=["grpc://localhost:1"], gated_grpc=True).shape == (0,)
    assert op(np.ones(3), debug_urls=["grpc://localhost:1", "file://dump"], gated_grpc=True).size > 0
    assert len(tfdbg.read_v1("dump").tensors) == 1


def test_copy():
    x, words = np.ones((2, 3)).T, np.array([b"a"], object)
    snapshot = tfdbg.copy(x, "x", ["DebugIdentity;file://dump;1"])
    assert (snapshot == x).all() and not np.shares_memory(snapshot, x)
    assert tfdbg.copy(x, "x", ["DebugIdentity;grpc://localhost:1;1"]) is x
    assert tfdbg.copy(words, "x", ["DebugIdentity;file://dump;0"]) is words


@pytest.mark.parametrize("name", ["../../out", "a/../../../out", "/out", "a\0b"])
def test_a_node_name_cannot_leave_the_dump(name):
    with pytest.raises(ValueError, match="node name"):
        tfdbg.identity(1.0, name, ["file://deep/dump"])
    assert os.listdir() == []


def test_a_failed_write_is_an_error_and_spares_the_other_urls(monkeypatch):
    Path("file").touch()
    with pytest.raises(OSError, match=r"file/_tfdbg.*cannot be written"):
        tfdbg.nan_count(1.0, "x", ["file://file", "file://dump"])
    assert len(tfdbg.read_v1("dump").tensors) == 1
    monkeypatch.setenv("TFDBG_DISK_BYTES_LIMIT", "1")
    with pytest.raises(OSError, match="TFDBG_DISK_BYTES_LIMIT"):
        tfdbg.identity(1.0, "x", ["file://dump"])


@pytest.mark.parametrize(
    "call",
    [
        lambda: tfdbg.nan_count(["text"]),
        lambda: tfdbg.nan_count(object()),
        lambda: tfdbg.nan_count(1.0, "x:y"),
        lambda: tfdbg.nan_count(1.0, "x", ["http://localhost"]),
        lambda: tfdbg.nan_count(1.0, "x", [3]),
        lambda: tfdbg.numeric_summary(1.0, lower_bound="low"),
        lambda: tfdbg.numeric_summary_v2(1.0, "4"),
        lambda: tfdbg.numeric_summary_v2(1.0, 4, tensor_id=2**70),
        lambda: tfdbg.numeric_summary_v2(1.0, 4, output_dtype="int32"),
        lambda: tfdbg.identity_v2(1.0, debug_urls=["grpc://localhost:1"]),
        lambda: tfdbg.copy(1.0, "x", ["DebugIdentity"]),
        lambda: summary.scalar([1], [1.0]),
        lambda: summary.scalar("a", "b"),
        lambda: summary.histogram("a", [1j]),
        lambda: summary.merge([1]),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(ValueError):
        call()


def test_op_specs():
    spec = tfdbg.parse_op_spec(
        " DebugNumericSummary ( lower_bound = -1.2;; mute_if_healthy=T ; tensor_name=1; )\r\n"
    )
    assert spec.attributes == {"lower_bound": np.float32(-1.2), "mute_if_healthy": True, "tensor_name": "1"}
    assert spec.text == "DebugNumericSummary(lower_bound=-1.2;mute_if_healthy=true;tensor_name=1)"
    assert (
        tfdbg.parse_op_spec("DebugIdentity()").text
        == tfdbg.parse_op_spec("DebugIdentity").text
        == "DebugIdentity"
    )
    assert tfdbg.parse_op_spec("DebugNumericSummaryV2(tensor_id=+7)").attributes == {"tensor_id": 7}
    for word in "true", "TRUE", "t", "1", "False", "F", "0":
        assert tfdbg.parse_op_spec(f"DebugIdentity(gated_grpc={word})").attributes["gated_grpc"] is (
            word[0] in "tT1"
        )


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        *((rest, "brackets") for rest in ["(", ")", ")(", "(())", "()x", "(a=1))"]),
        *((f"({part})", "key=value") for part in ["=", "lower_bound=", "=1", "lower_bound:1", "a=b=c"]),
        ("(lower_bound=1; lower_bound=1)", "twice"),
        ("(lower_bound=1x)", "a number"),
        ("(mute_if_healthy=yes)", "true or false"),
        ("(foo=1; upper_bound=2; bar=3)", "on node a/b: 2 unknown attributes: foo, bar"),
        ("V2(tensor_id=1.5)", "an integer"),
        ("V9", "no such op"),
    ],
)
def test_bad_op_specs(rest, message):
    with pytest.raises(ValueError, match=message):
        tfdbg.parse_op_spec("DebugNumericSummary" + rest, "a/b")


@pytest.mark.parametrize("text", ["", " ", "()", "(a=1)"])
def test_an_op_spec_needs_a_name(text):
    with pytest.raises(ValueError, match="name is missing"):
        tfdbg.parse_op_spec(text)
