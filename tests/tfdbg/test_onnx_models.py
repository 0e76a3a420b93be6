"""Health outputs in ONNX models, which ONNX Runtime then runs."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from harness import command
from huggingface_hub import hf_hub_download

SUFFIX = "/_whynan/health"
NESTED = """
<ir_version: 8, opset_import: ["" : OPSET, "local" : 1]>
main (float[N] x, bool flip, int64 turns) => (float[N] y, int64[1] size) {
    size = Shape(x)
    picked = If(flip) <
        then_branch = a () => (float[N] t) { t = local.Ratio(x, x) },
        else_branch = b () => (float[N] t) { t = Log(x) }>
    y = Loop(turns, , picked) <body = c (int64 i, bool go, float[N] v) => (bool more, float[N] w) {
        more = Identity(go)
        w = local.Ratio(v, x)
    }>
}
<domain: "local", opset_import: ["" : OPSET]>
Ratio (p, q) => (r) { r = Div(p, q) }
"""


def rewrite(job, source, *options, out="out.onnx"):
    outcome = command(job, source, "-o", out, *options)
    assert outcome.status == 0, outcome.stderr
    onnx.checker.check_model(out, full_check=True)
    return outcome


def run(path, **feeds):
    session = onnxruntime.InferenceSession(path)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def healths(outputs):
    return {
        name.removesuffix(SUFFIX): list(value) for name, value in outputs.items() if name.endswith(SUFFIX)
    }


@pytest.mark.parametrize("opset", [12, 18])
def test_branches_loops_and_functions(opset):
    onnx.save(onnx.parser.parse_model(NESTED.replace("OPSET", str(opset))), "in.onnx")
    rewrite("instrument", "in.onnx")
    feeds = {"x": np.float32([0, -1, 2]), "flip": np.array(False), "turns": np.array(2)}
    outputs = run("out.onnx", **feeds)
    np.testing.assert_array_equal(outputs["y"], run("in.onnx", **feeds)["y"])
    once, twice, never = [3, 1, 0, 1], [6, 2, 0, 2], [0, 0, 0, 0]
    assert healths(outputs) == {
        **{"picked": once, "picked/else_branch/t": once, "y": once, "y/w": twice, "y/w/r": twice},
        **{"picked/then_branch/t": never, "picked/then_branch/t/r": never},
    }
    other = healths(run("out.onnx", x=feeds["x"], flip=np.array(True), turns=np.array(0)))
    assert (other["picked/then_branch/t/r"], other["y/w"]) == ([3, 0, 0, 1], never)

    rewrite("strip", "out.onnx", out="back.onnx")
    assert Path("back.onnx").read_bytes() == Path("in.onnx").read_bytes()


def test_only_float_tensors_are_watched():
    text = """
    <ir_version: 8, opset_import: ["" : 18]>
    main (double[N] x) => (float16[M] y) {
        big = Exp(x)
        k = Constant<value_ints = [2]>()
        top, places = TopK(big, k)
        parts = SplitToSequence(top)
        joined = ConcatFromSequence<axis = 0>(parts)
        is_nan = IsNaN(joined)
        chosen = Where(is_nan, top, joined)
        y = Cast<to = 10>(chosen)
    }"""
    onnx.save(onnx.parser.parse_model(text), "in.onnx")
    rewrite("instrument", "in.onnx", "--skip-op", "Top")
    found = healths(run("out.onnx", x=np.float64([1, 100, 0])))
    assert found == {"big": [3, 0, 0, 0], "joined": [2, 0, 0, 0], "chosen": [2, 0, 0, 0], "y": [2, 0, 1, 0]}


def test_a_string_is_never_taken_for_a_float():
    text = """
    <ir_version: 8, opset_import: ["" : 18, "local" : 1, "ai.onnx.ml" : 3]>
    main (float[1] x, int64[1] n, string[1] s) => (float[1] y) {
        label = ai.onnx.ml.LabelEncoder<keys_floats = [1.0], values_strings = ["a"]>(x)
        same = local.Same(x)
        text = local.Same(s)
        m = local.Twice(n)
        y = local.Twice(same)
    }
    <domain: "local", opset_import: ["" : 18]> Same (a) => (b) { b = Identity(a) }
    <domain: "local", opset_import: ["" : 18]> Twice (a) => (b) { b = Add(a, a) }"""
    onnx.save(onnx.parser.parse_model(text), "in.onnx")
    assert "the type that LabelEncoder gives is unknown" in rewrite("instrument", "in.onnx").stderr
    found = healths(run("out.onnx", x=np.float32([3e38]), n=np.int64([1]), s=np.array(["a"], object)))
    assert found == {"same": [1, 0, 0, 0], "m/b": [1, 0, 0, 0], "y": [1, 0, 1, 0], "y/b": [1, 0, 1, 0]}


def with_external_weights(count, location="data/weights.bin"):
    """x times the last of `count` weights, which are holes in a file."""
    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        main (float[1] x, int64[1] at) => (float[1] y) { w = Gather(table, at)  y = Div(x, w) }""")
    table = graph.graph.initializer.add(name="table", data_type=1, dims=[count], data_location=1)
    table.external_data.add(key="location", value=location)
    Path("in/data").mkdir(parents=True)
    Path("in/model.onnx").write_bytes(graph.SerializeToString())
    Path("in/data/weights.bin").touch()
    os.truncate("in/data/weights.bin", 4 * count)


@pytest.mark.parametrize(("count", "out"), [(1000, "new/out.onnx"), (600_000_000, "in/out.onnx")])
def test_external_data_is_found_from_the_output(count, out):
    with_external_weights(count)
    assert command("instrument", "in/model.onnx", "-o", out).status == 0
    assert healths(run(out, x=np.float32([1]), at=np.int64([count - 1])))["y"] == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("location", "out", "message"),
    [
        ("../secret", "out.onnx", "outside its folder"),
        ("gone.bin", "out.onnx", "gone.bin is missing"),
        ("data/weights.bin", "in/data/weights.bin", "never changed"),
    ],
)
def test_bad_external_data_is_refused(location, out, message):
    with_external_weights(4, location)
    assert message in command("instrument", "in/model.onnx", "-o", out).stderr
    assert (os.listdir(), os.path.getsize("in/data/weights.bin")) == (["in"], 16)


def test_a_model_that_is_cut_or_dangles_is_refused():
    model = onnx.parser.parse_model(NESTED.replace("OPSET", "18"))
    whole = model.SerializeToString()
    model.graph.node[0].input[0] = "gone"
    for content, message in [(whole[:200], "not a whole"), (model.SerializeToString(), "the input gone")]:
        Path("in.onnx").write_bytes(content)
        outcome = command("instrument", "in.onnx", "-o", "out.onnx")
        assert (outcome.status, os.listdir()) == (2, ["in.onnx"])
        assert message in outcome.stderr


def test_minilm_gives_the_same_embeddings():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert rewrite("instrument", path).stderr == ""
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 12))
    feeds = {"input_ids": ids, "attention_mask": np.int64(ids > 3000), "token_type_ids": ids * 0}
    outputs = run("out.onnx", **feeds)
    np.testing.assert_allclose(
        outputs["last_hidden_state"], run(path, **feeds)["last_hidden_state"], atol=1e-4
    )
    assert healths(outputs)["last_hidden_state"] == [2 * 12 * 384, 0, 0, 0]
    inferred = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    floats = {v.name for v in (*inferred.value_info, *inferred.output) if v.type.tensor_type.elem_type == 1}
    assert set(healths(outputs)) == floats
