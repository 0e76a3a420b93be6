"""Lost digits in ONNX Runtime's runs."""

import pytest
from harness import script
from harness import watch as watch_in

PRELUDE = """
import numpy as np, onnx, onnxruntime as ort
def build(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>' + text)
def load(text):
    return ort.InferenceSession(build(text).SerializeToString())
rng = np.random.default_rng(0)
x = rng.uniform(0, 4, 64).astype(np.float32)
"""

OFFSET = """
session = load('''g (float[n] x, float[1] offset) => (float[n] y) {
  [move] moved = Add(x, offset)
  [pack] packed = Cast<to = 10>(moved)
  [keep] kept = Concat<axis = 0>(packed)
  [read] read = Cast<to = 1>(kept)
  [back] y = Sub(read, offset)
}''')
def run(offset):
    return session.run(None, {'x': x, 'offset': np.float32([offset])})[0]
"""

FAULTS = {
    "offset": (OFFSET + "print(run(20000).tobytes().hex())", ["pack"]),
    "cancellation": (
        """
session = load('''g (float[n] x) => (float[1] y) {
  [square] squares = Mul(x, x)
  [second] second = ReduceMean(squares)
  [mean] mean = ReduceMean(x)
  [first] first = Mul(mean, mean)
  [variance] y = Sub(second, first)
}''')
print(session.run(None, {'x': x + 20000})[0].tobytes().hex())""",
        ["square", "second", "mean", "first"],
    ),
    "a variance that is used": (
        """
session = load('''g (float[8, 8] x) => (float[8, 8] y) <int64[1] axis = {1}, float least = {1e-6}> {
  [mean] mean = ReduceMean(x, axis)
  [square] squares = Mul(x, x)
  [second] second = ReduceMean(squares, axis)
  [first] first = Mul(mean, mean)
  variance = Sub(second, first)
  bounded = Max(variance, least)
  centred = Sub(x, mean)
  y = Div(centred, bounded)
}''')
print(session.run(None, {'x': x.reshape(8, 8) + 5000})[0].tobytes().hex())""",
        ["square", "second", "first"],
    ),
    "accumulator": (
        """
session = load('''g (float[1] start, float[n, 1] terms) => (float[1] y) {
  total = Scan<num_scan_inputs = 1, body = b (float[1] old, float[1] term) => (float[1] new) {
    [gather] new = Add(old, term)
  }>(start, terms)
  y = Sub(total, start)
}''')
print(session.run(None, {'start': np.float32([1e8]), 'terms': x[:, None] * 1.3})[0].tobytes().hex())""",
        ["gather"],
    ),
}


def watch(path, mode="native", **options):
    return watch_in(path, mode, framework="onnxruntime", **options)


@pytest.mark.parametrize("case", FAULTS)
def test_the_node_that_loses_the_digits_is_named_and_results_are_unchanged(case):
    body, names = FAULTS[case]
    path = script(body, prelude=PRELUDE)
    report = watch(path)
    assert report["verdict"] == "fault", report
    assert report["findings"][0]["name"] in names
    assert report["stdout"] == watch(path, None)["stdout"]


def test_a_loss_that_the_provider_avoids_is_no_finding():
    body = """
    session = load('''g (float16[n] x, float16[1] offset) => (float16[n] y, int64[1] best) {
      moved = Add(x, offset)
      y = Sub(moved, offset)
      best = ArgMax(y)
    }''')
    y, _ = session.run(None, {'x': x.astype(np.float16), 'offset': np.float16([20000])})
    assert np.allclose(y, x, atol=0.01)
    """
    assert watch(script(body, prelude=PRELUDE))["verdict"] == "healthy"


def test_only_level_shadow_follows_every_run():
    path = script(OFFSET + "for _ in range(1000): run(1)\nrun(20000)", prelude=PRELUDE)
    assert watch(path)["verdict"] == "healthy"
    assert watch(path, level="shadow")["findings"][0]["name"] == "pack"


def test_only_level_shadow_follows_a_large_run():
    path = script(OFFSET + "x = np.tile(x, 70000)\nrun(20000)", prelude=PRELUDE)
    assert watch(path)["verdict"] == "healthy"
    assert watch(path, level="shadow")["findings"][0]["name"] == "pack"


def test_weights_are_read_again_for_the_wide_run():
    body = """
    model = build('''g (float[1, 64] x) => (float[1, 128] y) {
      [layer] h = MatMul(x, w)
      [move] moved = Add(h, offset)
      y = Sub(moved, offset)
    }''')
    stored = {'w': rng.normal(size=(64, 128)).astype(np.float32), 'offset': np.float32([1e9])}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in stored.items())
    ort.InferenceSession(model.SerializeToString()).run(None, {'x': x[None]})
    """
    assert watch(script(body, prelude=PRELUDE))["findings"][0]["name"] == "move"
