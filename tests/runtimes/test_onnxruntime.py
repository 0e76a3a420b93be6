"""Unmodified ONNX Runtime programs. The labels in programs/onnxruntime are model-labelled."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import assert_as_labelled, assert_blamed, gaps, labels, run, script
from harness import watch as watch_in

PRELUDE = """
import numpy as np, onnx, onnxruntime as ort
def build(text):
    header = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3, "local" : 1]>'
    return onnx.parser.parse_model(header + text)
def load(text, *options):
    return ort.InferenceSession(build(text).SerializeToString(), *options)
good, bad, missing = np.float32([[1, 4, 9], [1, -4, 9], [1, np.nan, 9]])
ROOT = "g (float[n] x) => (float[n] y) { [root] r = Sqrt(x) y = Neg(r) }"
PICK = "g (float[n] x) => (int64[1] y) { [root] r = Sqrt(x) y = ArgMax(r) }"
"""


def watch(path, mode="native", **options):
    return watch_in(path, mode, framework="onnxruntime", **options)


def program(body):
    return script(body, prelude=PRELUDE)


@pytest.mark.parametrize(
    ("path", "label"), labels("zoo", "onnxruntime") + labels("programs/onnxruntime", "onnxruntime")
)
def test_labelled_program(path, label):
    report = watch(path)
    assert_as_labelled(report, path, label)
    assert not report["unwatched"]
    if label.get("name") is not None:
        assert (report["findings"][0]["name"], report["findings"][0]["cause"]) == (
            label["name"],
            label["cause"],
        )


WAYS_TO_RUN = {
    "keywords": "print(session.run(input_feed={'x': x}, output_names=['y']))  # born",
    "list": "print(session.run([], {'x': x.tolist()}))  # born",
    "ort_values": """
outputs = session.run_with_ort_values(None, {'x': ort.OrtValue.ortvalue_from_numpy(x)})  # born
print([output.numpy() for output in outputs])""",
    "binding": """
binding = session.io_binding()
binding.bind_input('x', 'cpu', 0, np.float32, x.shape, x.ctypes.data)
binding.bind_output('y')
for _ in range(2):
    session.run_with_iobinding(binding)  # born
    print(binding.copy_outputs_to_cpu(), len(binding.get_outputs()))""",
    "async": """
import queue
answers = queue.Queue()
session.run_async(None, {'x': x}, lambda outputs, *_: answers.put(repr(outputs)), None)  # born
print(answers.get())""",
    "threads": """
from concurrent.futures import ThreadPoolExecutor
def work(_):
    return session.run(None, {'x': x})  # born
print(list(ThreadPoolExecutor(4).map(work, range(16))))""",
    "new_providers": """
session.set_providers(['CPUExecutionProvider'])
print(session.run(None, {'x': x}))  # born""",
}


@pytest.mark.parametrize("model", ["ROOT", "PICK"])
@pytest.mark.parametrize("way", WAYS_TO_RUN)
def test_each_way_to_run_is_watched_and_unchanged(way, model):
    path = program(f"""
class Mine(ort.InferenceSession): pass
options = ort.SessionOptions()
options.intra_op_num_threads = 2
session, x = Mine(build({model}).SerializeToString(), options), bad
print([output.name for output in session.get_outputs()], session.run(None, dict(x=good)))
{WAYS_TO_RUN[way]}""")
    report = watch(path)
    assert_blamed(report, path, op="sqrt", name="root", cause="sqrt-of-negative")
    assert report["stdout"] == watch(path, None)["stdout"]


# A graph, its input, and the node and cause to blame.
FAULTS = {
    "unnamed": ("g (float[n] x) => (float[n] y) { r = Log(x) y = Neg(r) }", "bad", "r", "log-of-negative"),
    "unsorted": ("g (float[n] x) => (float[n] y) { y = Neg(r) r = Log(x) }", "bad", "r", "log-of-negative"),
    "cast": (
        "g (float[n] x) => (int32[n] y) { r = Sqrt(x) y = Cast<to=6>(r) }",
        "bad",
        "r",
        "sqrt-of-negative",
    ),
    "top_k": (
        "g (float[n] x) => (int64[1] y) <int64[1] k = {1}> { r = Sqrt(x) v, y = TopK(r, k) }",
        "bad",
        "r",
        "sqrt-of-negative",
    ),
    "wrong_zero": (
        "g (float[n] x) => (float[n] y) { s = Mul(x, x) t = ReduceSum(s) r = Sqrt(t) y = Div(x, r) }",
        "good * 1e20",
        "s",
        "absorbed-overflow",
    ),
    "norm": (
        "g (float[n] x) => (float[n] y) { r = ReduceL2(x) y = Div(x, r) }",
        "good * 1e20",
        "r",
        "absorbed-overflow",
    ),
    "feed": ("g (float[n] x) => (float[1] y) { y = ReduceSum(x) }", "missing", "x", "nan-in-input"),
    "bias": (
        "g (float[n] x) => (float[n] y) <float[3] b = {0, nan, 1}> { y = Add(x, b) }",
        "good",
        "b",
        "non-finite-in-checkpoint",
    ),
    "filled_mask": (
        """g (float[n] x) => (float[n] y) {
            s = Shape(x) m = ConstantOfShape<value = float[1] {-inf}>(s) y = Mul(x, m) }""",
        "good - 1",
        "y",
        "mask-turned-nan",
    ),
    "branch": (
        """g (float[n] x) => (float[n] y) <bool c = {0}> { y = If(c) <
            else_branch = e () => (float[n] b) { b = Log(x) },
            then_branch = t () => (float[n] a) { a = Sqrt(x) }> }""",
        "bad",
        "b",
        "log-of-negative",
    ),
    "scan": (
        """g (float[n] x) => (float z, float[n] y) <float zero = {0}> {
            z, y = Scan(zero, x) <num_scan_inputs = 1, scan_input_directions = [1],
              body = b (float s, float e) => (float t, float o) { t = Add(s, e) o = Acosh(e) }> }""",
        "bad",
        "o",
        "argument-out-of-range",
    ),
    "function": (
        """g (float[n] x) => (int64[1] y) { y = local.pick<slope = 2.0>(x) }
        <domain: "local", opset_import: ["" : 21]>
        pick <slope> (a) => (b) { l = LeakyRelu<alpha: float = @slope>(a) r = Sqrt(l) b = ArgMax(r) }""",
        "bad",
        "r",
        "sqrt-of-negative",
    ),
    "sequence": (
        "g (float[n] x) => (seq(float[n]) y) { r = Sqrt(x) y = SequenceConstruct(x, r) }",
        "bad",
        "r",
        "sqrt-of-negative",
    ),
    "map": (
        """g (float[1, n] x) => (seq(map(int64, float)) y) {
            r = Sqrt(x) y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>(r) }""",
        "bad[None]",
        "r",
        "sqrt-of-negative",
    ),
    "skipped_by_max": (
        "g (float[n] x) => (float[1] y) { r = Sqrt(x) y = ReduceMax(r) }",
        "bad",
        "r",
        "sqrt-of-negative",
    ),
    "swallowed_by_gates": (
        """g (float[n, 1, 1] x) => (float[n, 1, 1, 1] y) <float[1, 3, 1] w = {1, 1, 1}> {
            y = GRU<hidden_size = 1>(x, w, w) }""",
        "missing[:, None, None]",
        "x",
        "nan-in-input",
    ),
    "marker_beside_its_spread": (
        "g (float[n] x) => (float[n] y) { m = ReduceMean(x) y = Sub(x, m) }",
        "missing",
        "x",
        "nan-in-input",
    ),
    "swallowed_by_fusion": (
        """g (float[1, 1, 1, 3] x) => (float[1, 1, 1, 3] y) <float[1, 1, 1, 1] w = {2}> {
            r = Sqrt(x) c = Conv(r, w) y = Relu(c) }""",
        "bad[None, None, None]",
        "r",
        "sqrt-of-negative",
    ),
    "negative_power": (
        "g (float[n] x) => (float[n] y) <float p = {-0.5}> { s = Mul(x, x) y = Pow(s, p) }",
        "good * 1e20",
        "s",
        "absorbed-overflow",
    ),
    "embedding_row": (
        "g (int64[n] x) => (float[n] y) <float[2] table = {1, nan}> { y = Gather(table, x) }",
        "np.arange(2)",
        "table",
        "non-finite-in-checkpoint",
    ),
    "omitted_optional": (
        """g (optional(float[n]) o, float[n] x) => (float[n] y, bool b) {
            b = OptionalHasElement(o) y = Sqrt(x) }""",
        "bad",
        "y",
        "sqrt-of-negative",
    ),
    "bfloat16": (
        "g (float[n] x) => (float[n] y) { r = Sqrt(x) b = Cast<to=16>(r) y = Cast<to=1>(b) }",
        "bad",
        "r",
        "sqrt-of-negative",
    ),
}


@pytest.mark.parametrize("case", FAULTS)
def test_fault_is_blamed_on_its_node(case):
    graph, x, name, cause = FAULTS[case]
    path = program(f"load({graph!r}).run(None, dict(x={x}))  # born")
    report = watch(path)
    assert_blamed(report, path, name=name, cause=cause)
    assert not report["unwatched"]


def test_bfloat16_that_is_bound_by_its_address_is_copied_by_the_runtime():
    """As from a GPU, where NumPy cannot be asked for that type."""
    path = program("""
        session = load(
            "g (bfloat16[n] x) => (bfloat16[n] y) { f = Cast<to=1>(x) r = Sqrt(f) y = Cast<to=16>(r) }")
        given, result = np.array([0x4080, 0xBF80], np.uint16), np.zeros(2, np.uint16)  # 4 and -1
        binding = session.io_binding()
        binding.bind_input("x", "cpu", 0, 16, [2], given.ctypes.data)
        binding.bind_output("y", "cpu", 0, 16, [2], result.ctypes.data)
        session.run_with_iobinding(binding)  # born
        print(result[0])
    """)
    report = watch(path)
    assert_blamed(report, path, name="r", cause="sqrt-of-negative")
    assert (report["stdout"], report["unwatched"]) == (f"{0x4000}\n", [])


def test_loop_iteration_is_named():
    outcome = run(Path(__file__).parents[1] / "programs/onnxruntime/ort_reservoir_loop.py")
    assert outcome.status == 1
    assert "iteration 4" in outcome.stderr


def test_decision_that_is_not_fetched_does_no_harm():
    graph = "g (float[n] x) => (float[n] y, int64[1] i) { y = Neg(x) r = Sqrt(x) i = ArgMax(r) }"
    assert watch(program(f"load({graph!r}).run(['y'], dict(x=bad))"))["verdict"] == "healthy"


def test_index_cast_from_nan_is_blamed_when_the_run_fails():
    graph = "g (float[n] x) => (float[n] y) { r = Sqrt(x) i = Cast<to=7>(r) y = Gather(x, i) }"
    path = program(f"load({graph!r}).run(None, dict(x=bad / 9))  # born")
    assert_blamed(watch(path, may_fail=True), path, name="r")


def test_state_that_is_bound_as_input_and_output():
    path = program("""
        session, state = load(ROOT), ort.OrtValue.ortvalue_from_numpy(good.copy())
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", state)
        binding.bind_ortvalue_output("y", state)
        for _ in range(2):
            session.run_with_iobinding(binding)  # born
    """)
    assert_blamed(watch(path), path, name="root")


def test_session_made_before_the_watch_and_used_after_it():
    path = program("""
        import whynan
        older = load(PICK)
        with whynan.watch() as run:
            older.run(None, dict(x=bad))
            newer = load(PICK)
        print(run.findings[0].name, len(newer.run(None, dict(x=bad))))
        with whynan.watch() as run:
            newer.run(None, dict(x=bad))
        print(run.findings[0].name)
    """)
    assert watch(path, None)["stdout"] == "root 1\nroot\n"


def test_initializer_from_the_session_options_is_replayed():
    path = program("""
        options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(bad)
        options.add_initializer("w", value)
        graph = "g (float[3] x) => (float[3] y) <float[3] w = {1, 1, 1}> { m = Mul(x, w) y = Sqrt(m) }"
        load(graph, options).run(None, dict(x=good))  # born
    """)
    assert_blamed(watch(path), path, name="y", cause="sqrt-of-negative")


def test_ort_file_has_its_outputs_checked():
    path = program("""
        options = ort.SessionOptions()
        options.optimized_model_filepath = "root.ort"
        load(ROOT, options)
        ort.InferenceSession("root.ort").run(None, dict(x=bad))  # born
    """)
    report = watch(path)
    assert_blamed(report, path, op="run", name="root.ort")
    assert any("root.ort" in what for what in gaps(report))
    healthy = program('ort.InferenceSession("root.ort").run(None, dict(x=good))')
    assert watch(healthy)["verdict"] == "unchecked"


def test_files_that_are_gone_or_changed():
    path = program("""
        import os
        model = build(ROOT)
        model.doc_string = "x" * 5_000_000  # too large to be copied
        for name in ("removed.onnx", "rewritten.onnx"):
            onnx.save(model, name)
        sessions = [ort.InferenceSession(name) for name in ("removed.onnx", "rewritten.onnx")]
        os.remove("removed.onnx")
        onnx.save(build(PICK), "rewritten.onnx")
        for session in sessions:
            session.run(None, dict(x=bad))
    """)
    report = watch(path)
    assert [finding["name"] for finding in report["findings"]] == ["root", "rewritten.onnx"]
    assert any("rewritten.onnx has changed" in what for what in gaps(report))


def test_saved_optimised_model_has_no_probes():
    path = program("""
        options = ort.SessionOptions()
        options.optimized_model_filepath = "saved.onnx"
        load(PICK, options).run(None, dict(x=bad))  # born
    """)
    assert_blamed(watch(path), path, name="root")
    assert [output.name for output in onnx.load("saved.onnx").graph.output] == ["y"]


def test_float16_overflow_in_a_late_large_input_is_a_warning():
    path = program("""
        session = load("g (float16[n] x) => (float16[n] y) { e = Exp(x) y = Log(e) }")
        for _ in range(5000):
            session.run(None, dict(x=np.float16([1, 2])))
        print(session.run(None, dict(x=np.float16([1, 20])))[0])  # born
    """)
    report = watch(path)
    assert report["stdout"] == "[ 1. 20.]\n"
    assert_blamed(report, path, "warning", name="e", cause="hidden-by-wider-arithmetic")


def test_float16_underflow_that_would_divide_zero_by_zero_is_a_warning():
    graph = "g (float16[n] x) => (float16[n] y) { s = Mul(x, x) t = ReduceSum(s) y = Div(s, t) }"
    path = program(f"load({graph!r}).run(None, dict(x=np.float16([1e-4, 1e-4])))  # born")
    assert_blamed(watch(path), path, "warning", name="y", cause="hidden-by-wider-arithmetic")


def test_stop_on_fault():
    path = program("load(ROOT).run(None, dict(x=bad))  # born\nprint('went on')")
    report = watch(path, may_fail=True, stop_on_fault=True)
    assert "StoppedOnFault" in report["error"]
    assert report["stdout"] == ""


def test_missing_hook_leaves_the_program_running_and_unchecked():
    Path("onnxruntime.py").write_text(
        "__version__ = '99'\nOrtValue = SessionOptions = None\n"
        "class InferenceSession:\n    def run(self): return 'ran'\n"
    )
    outcome = run(script("import onnxruntime\nprint(onnxruntime.InferenceSession().run())", prelude=""))
    assert (outcome.status, outcome.stdout, outcome.report["verdict"]) == (2, "ran\n", "unchecked")
    assert "ONNX Runtime 99, which whynan cannot hook (AttributeError" in outcome.stderr


MINILM = """
from huggingface_hub import hf_hub_download
path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
ids = np.array([[101, 7592, 2088, 102, 0, 0], [101, 1996, 3712, 2003, 2630, 102]])
feeds = dict(input_ids=ids, attention_mask=(ids > 0).astype(np.int64), token_type_ids=0 * ids)
"""


def test_minilm_is_healthy_and_bit_identical():
    path = program(MINILM + "print(ort.InferenceSession(path).run(None, feeds)[0].tobytes().hex())")
    report = watch(path)
    assert (report["verdict"], report["unwatched"]) == ("healthy", [])
    assert report["stdout"] == watch(path, None)["stdout"]


def test_minilm_with_a_negative_epsilon():
    path = program(
        MINILM
        + """
model = onnx.load(path)
add = next(node for node in model.graph.node if node.name == "/encoder/layer.3/output/LayerNorm/Add")
model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(-100), "epsilon"))
add.input[1] = "epsilon"
ort.InferenceSession(model.SerializeToString()).run(None, feeds)  # born"""
    )
    assert_blamed(watch(path), path, op="sqrt", name="/encoder/layer.3/output/LayerNorm/Sqrt")


@pytest.fixture
def model_files():
    text = (
        '<ir_version: 9, opset_import: ["" : 17]> g (float[n, 2] x) => (float[n, 2] y) { [root] y = Sqrt(x) }'
    )
    model = onnx.parser.parse_model(text).SerializeToString()
    Path("m.onnx").write_bytes(model)
    Path("cut.onnx").write_bytes(model[: len(model) // 2])
    Path("lfs.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    arrays = {
        "good": np.float32([[1, 2]]),
        "bad": np.float32([[1, -2]]),
        "double": np.ones((1, 2)),
        "wide": np.ones((1, 3), np.float32),
        "pickled": np.array([{}]),
    }
    for name, array in arrays.items():
        np.save(name, array)


@pytest.mark.usefixtures("model_files")
def test_model_with_no_script():
    healthy = run("m.onnx", "--input", "x=good.npy")
    assert (healthy.status, healthy.stdout) == (0, "y: float32 [1, 2]\n")
    faulty = run("--input=x=bad.npy", "m.onnx", "--show-ignored")
    assert (faulty.status, faulty.report["findings"][0]["name"]) == (1, "root")


@pytest.mark.usefixtures("model_files")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m.onnx", "m.onnx: the input x (float32 [n, 2]) is missing"),
        ("m.onnx --input z=good.npy", "m.onnx: it has no input z"),
        ("m.onnx --input x=none.npy", "none.npy: No such file"),
        ("m.onnx --input x=double.npy", "double.npy: its dtype is float64"),
        ("m.onnx --input x=wide.npy", "wide.npy: its shape is [1, 3]"),
        ("m.onnx --input x=pickled.npy", "pickled.npy: not a .npy file of numbers"),
        ("cut.onnx", "cut.onnx: not an ONNX model, or one that is cut off"),
        ("lfs.onnx", "lfs.onnx: this is a Git LFS pointer"),
        ("none.onnx", "none.onnx: no such model"),
    ],
)
def test_bad_model_or_input_is_a_usage_error(words, message):
    outcome = run(*words.split())
    assert outcome.status == 2
    assert outcome.stderr.startswith(f"whynan: {message}")
    assert outcome.stderr.count("\n") == 1


def test_an_overflow_inside_a_norm_is_a_wrong_zero():
    path = program("""
import whynan
ort.set_default_logger_severity(3)
HEADER = '<ir_version: 10, opset_import: ["" : 23, "ai.onnx.ml" : 3, "com.microsoft" : 1]>'
STORED = "<float[3] w = {1, 2, 3}, float[2] c = {1, 2}, int64[2] rows = {2, 3}>"
for node in (
    "y = LayerNormalization(x, w, w)",
    "y = RMSNormalization(x, w)",
    "y = SimplifiedLayerNormalization(x, w)",
    "y = com.microsoft.SkipLayerNormalization(x, x, w)",
    "y = LpNormalization(x)",
    "y = InstanceNormalization(x, c, c)",
    "y = MeanVarianceNormalization<axes = [2]>(x)",
    "a = Neg(c) b = Abs(c) y, m, v = BatchNormalization<training_mode = 1>(x, c, c, a, b)",
    "r = Reshape(x, rows) y = ai.onnx.ml.Normalizer<norm = \\"L2\\">(r)",
):
    model = onnx.parser.parse_model(f"{HEADER} g (float[1, 2, 3] x) => (float[] y) {STORED} {{ {node} }}")
    for size in 1e18, 1.5e19:
        with whynan.watch() as run:
            session = ort.InferenceSession(model.SerializeToString())
            for scale in *[1] * 100, size:
                session.run(None, {"x": np.float32([[[1e-3, 0, 2e-3], [scale, -scale, 1]]])})
        print(run.verdict, *(finding.cause for finding in run.findings))
""")
    assert watch(path, None)["stdout"].splitlines() == ["healthy", "fault absorbed-overflow"] * 9
