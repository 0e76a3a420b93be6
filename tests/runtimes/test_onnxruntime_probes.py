"""Harm behind finite outputs is seen in every run of an ONNX model, or the verdict is `unchecked`."""

import json

import onnx
from harness import command, script, watch

# The late run comes once the budget is spent and off the schedule, with feeds that are like the earlier ones.
PRELUDE = """
import contextlib, json, os, numpy as np, onnx, onnxruntime as ort, whynan
ort.set_default_logger_severity(3)
HEADER = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1, "local" : 1]>'
def build(text):
    return onnx.parser.parse_model(HEADER + text)
def loader(model, *options, **named):
    content = build(model).SerializeToString() if isinstance(model, str) else model
    return lambda: ort.InferenceSession(content, *options, **named)
def verdict(load, x, late, run=lambda session, x: session.run(None, dict(x=x))):
    with whynan.watch() as watched:
        session = load()
        for _ in range(400):
            run(session, x)
        result = run(session, late)
    assert np.isfinite(result[0]).all()
    if late is x:
        assert repr(result) == repr(run(load(), x))
    return " ".join([watched.verdict, *(finding.name for finding in watched.findings)])
found = {}
def check(case, load, x, late):
    found[case] = [verdict(load, x, x), verdict(load, x, late)]
good, bad = np.float32([[3, 4, 9], [3, 1, 9]])
ROOT = "two = Constant<value = float {2}>() c = CastLike(two, x) d = Sub(x, c) r = Sqrt(d)"
POOL = "y = MaxPool<kernel_shape = [1]>(a)"  # in one dimension, it never gives NaN
"""


def outcomes(body):
    path = script(body + "\nprint(json.dumps(found))", prelude=PRELUDE)
    return json.loads(watch(path, None, framework="onnxruntime")["stdout"])


def assert_seen_late(found, cases):
    assert found == {case: ["healthy", "fault r"] for case in found}
    assert len(found) == cases


def test_late_nan_in_any_body_or_type_or_kernel():
    found = outcomes('''
PICK = ROOT + " i = ArgMax(r)"
check("float16", loader(f"g (float16[n] x) => (int64[1] i) {{ {PICK} }}"), np.float16(good), np.float16(bad))
for case, nodes in {
    "branch": f"""s = ReduceSum(x) on = Cast<to=9>(s) y = If(on) <
        then_branch = t () => (int64[1] i) {{ {PICK} }},
        else_branch = e () => (int64[1] j) {{ j = ArgMin(x) }}>""",
    "loop": f"""k = Constant<value = int64 {{2}}>() y = Loop(k, "") <
        body = b (int64 at, bool on) => (bool more, int64[1] i) {{ more = Identity(on) {PICK} }}>""",
    "loop with no iteration": f"""k = Constant<value = int64 {{0}}>() z = Loop(k, "") <
        body = b (int64 at, bool on) => (bool more, int64[1] j) {{
            more = Identity(on) l = Log(x) j = ArgMax(l) }}> {ROOT} y = ArgMax(r)""",
    "quantisation": ROOT + " q, scale, zero = DynamicQuantizeLinear(r) y = Cast<to=7>(q)",
}.items():
    check(case, loader(f"g (float[n] x) => (int64[] y) {{ {nodes} }}"), good, bad)
check("function", loader(f"""g (float[n] x) => (int64[1] y) {{ y = local.pick(x) }}
    <domain: "local", opset_import: ["" : 21]> pick (x) => (i) {{ {PICK} }}"""), good, bad)
for case, nodes in {
    "maximum": "y = ReduceMax(r)",
    "pooling": "a = Neg(r) " + POOL,
    "fused": "v = Conv(r, w) a = Relu(v) " + POOL,
    "fused sum": "v = Conv(x, w) s = Add(v, r) a = Relu(s) " + POOL,
}.items():
    text = f"g (float[1, 1, 3] x) => (float[] y) <float[1, 1, 1] w = {{2}}> {{ {ROOT} {nodes} }}"
    check(case, loader(text), good[None, None], bad[None, None])
''')
    assert_seen_late(found, 10)


def test_instrumented_model_keeps_its_health_outputs():
    text = "g (float[n] x) => (float[1] y) { r = Sqrt(x) y = ReduceMax(r) }"
    onnx.save(onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>' + text), "plain.onnx")
    assert command("instrument", "plain.onnx", "-o", "counted.onnx").status == 0
    found = outcomes("""
load = lambda: ort.InferenceSession("counted.onnx")
found = [verdict(load, good, good), verdict(load, good, np.float32([3, -1, 9])), len(load().get_outputs())]
""")
    assert found == ["healthy", "fault r", 3]


def test_late_nan_in_a_large_model_or_one_with_external_data():
    found = outcomes("""
def model():
    made = build("g (float[n] x) => (int64[1] y) { d = Sub(x, w) r = Sqrt(d) y = ArgMax(r) }")
    made.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2, 2, 2]), "w"))
    return made
for folder in "plain", "blobs", "snapshot":
    os.mkdir(folder)
for folder in "plain", "blobs":
    onnx.save(model(), f"{folder}/m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
for name, blob in ("m.onnx", "1"), ("w.bin", "2"):
    os.rename(f"blobs/{name}", f"blobs/{blob}")
    os.symlink(f"../blobs/{blob}", f"snapshot/{name}")
options, beside = ort.SessionOptions(), ort.SessionOptions()
options.intra_op_num_threads = 1
FOLDER = "session.model_external_initializers_file_folder_path"
beside.add_session_config_entry(FOLDER, "plain")
check("file", lambda: ort.InferenceSession("plain/m.onnx"), good, bad)
check("links", lambda: ort.InferenceSession("snapshot/m.onnx", options), good, bad)
check("bytes", loader(open("plain/m.onnx", "rb").read(), beside), good, bad)
with whynan.watch():
    kept = ort.InferenceSession("snapshot/m.onnx", options).get_session_options()
assert kept.intra_op_num_threads == 1
for given in options, kept:
    with contextlib.suppress(RuntimeError):
        assert not given.get_session_config_entry(FOLDER)

with open("large.onnx", "wb") as file:  # it ends in a doc_string of 2**28 zeros
    file.write(model().SerializeToString() + b"\\x32\\x80\\x80\\x80\\x80\\x01")
    file.truncate(file.tell() + 2**28)
large = verdict(lambda: ort.InferenceSession("large.onnx"), good, bad)
assert large == "fault r", large
""")
    assert_seen_late(found, 3)


def test_overflow_deep_in_a_chain_of_convolutions():
    found = outcomes("""
layers = " ".join(f"c{at} = Conv(a{at}, w) a{at + 1} = Relu(c{at})" for at in range(12))
load = loader(f'''g (float[1, 2, 1] x) => (float[] y)
    <float[2, 2, 1] w = {{1e4, 0, 1e4, 0}}, float[1, 2, 1] z = {{1, -1}},
     float[1, 2, 1] cut = {{2, 2}}>
    {{ a0 = Sub(x, cut) {layers} e = Conv(a12, z) a = Relu(e) {POOL} }}''')
check("deep", load, np.float32([1, 9]).reshape(1, 2, 1), np.float32([3, 9]).reshape(1, 2, 1))
""")
    assert found == {"deep": ["healthy", "fault c9"]}


def test_nan_that_goes_through_erf():
    """The kernel of some versions turns it into a number."""
    found = outcomes("""
load = loader(f"g (float[n] x) => (float[n] y) {{ {ROOT} y = Erf(r) }}")
with whynan.watch() as watched:
    load().run(None, dict(x=bad))
found = [verdict(load, good, good), watched.findings[0].name]
""")
    assert found == ["healthy", "r"]


def test_masks_and_missing_values_stay_healthy():
    found = outcomes("""
for case, (nodes, x) in {
    "mask before a norm": ("p = Softmax(x) y = LayerNormalization(p, w)", [0, -np.inf, -3e38]),
    "masked maximum": ("s = Add(x, w) y = ReduceMax(s)", [0, -np.inf, -3e38]),
    "imputed": ("n = IsNaN(x) f = Where(n, w, x) y = LayerNormalization(f, w)", [1, np.nan, 2]),
    "timestamps": ("s = Mul(x, w) y = LayerNormalization(s, w)", [1.7e12, 1.8e12, 1.9e12]),
    "empty": ("l = Log(x) n = IsNaN(l) y = Where(n, x, l)", []),
}.items():
    x = np.float32(x)
    load = loader(f"g (float[n] x) => (float[] y) <float[3] w = {{1, 2, 3}}> {{ {nodes} }}")
    found[case] = verdict(load, x, x)
""")
    assert found == dict.fromkeys(found, "healthy")
    assert len(found) == 5


def test_what_cannot_be_probed_is_unchecked_with_advice():
    found = outcomes('''
def advice(load, x, run=lambda session, x: session.run(None, dict(x=x)), times=400):
    with whynan.watch() as watched:
        session = load()
        for _ in range(times):
            run(session, x)
    return f"{watched.verdict}: {watched.to_dict()['unwatched']}"
def in_vectors(session, x):
    native = ort.capi._pybind_state
    feeds, device = native.OrtValueVector(), ort.OrtDevice.make("cpu", 0)._get_c_device()
    feeds.push_back(ort.OrtValue.ortvalue_from_numpy(x)._ortvalue)
    session.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y"], native.OrtValueVector(), [device])
PICK = "g (float[n] x) => (int64[1] y) { r = Sqrt(x) y = ArgMax(r) }"
profiled, older = ort.SessionOptions(), loader(PICK)()
profiled.enable_profiling = True
found["enable_profiling off"] = advice(loader(PICK, profiled), good)
found["inside the block"] = advice(lambda: older, good)
found["use run"] = advice(loader(PICK), good, in_vectors)
def given(**options):
    return loader(PICK, providers=[("CPUExecutionProvider", options)])
found["option engine_cache_enable"] = advice(given(engine_cache_enable=1), good)
found["plain Scan"] = advice(loader("""g (float[n, 1] x) => (int64[] y) {
    y = Scan(x) <num_scan_inputs = 1, scan_output_axes = [1],
      body = b (float[1] e) => (int64[1] i) { r = Sqrt(e) i = ArgMax(r) }> }"""), good[:, None])
NORM = "g (float[n] x) => (float[n] y) { y = LpNormalization(x) }"
found["scale the inputs down"] = advice(loader(NORM), good * 1e17)
LRN = "g (float[1, 1, 1, 3] x) => (float[] y) { y = LRN<size = 1>(x) }"
found["LRN node y"] = advice(loader(LRN), good[None, None, None] * 1e20, times=1)
EMBED = """g (int32[1, 1] x) => (float[] y) <float[2, 2] t = {1, 2, 1e20, -1e20}, float[2] w = {1, 1}> {
    y, m = com.microsoft.EmbedLayerNormalization(x, "", t, t, "", w, w) }"""
found["EmbedLayerNormalization node y"] = advice(loader(EMBED), np.int32([[1]]), times=1)
assert verdict(loader(LRN), *[good[None, None, None]] * 2) == "healthy"
assert verdict(given(folder="graph_cache", use_graph=False), good, good) == "healthy"
# It needs no probe, only a look at its feed.
assert verdict(loader(NORM, profiled), good, good) == "healthy"
''')
    for words, report in found.items():
        assert report.startswith("unchecked")
        assert words in report
    assert len(found) == 8
