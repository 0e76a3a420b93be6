"""Harm that leaves a compiled program's results finite gets the verdict that it gets op by op."""

import pytest
from harness import assert_blamed, gaps, script, watch

# The body of a function of x, a harmless x, a harmful one, and the verdict.
TORCH = {
    "clamp": ("torch.clamp(x * x, max=65504.0)", "torch.ones(2).half()", "300 * x", "warning"),
    "minimum": (
        "torch.minimum(x.exp(), torch.full_like(x, 6e4))",
        "torch.ones(2).half()",
        "12 * x",
        "warning",
    ),
    "rms_norm": ("x * x.square().mean(-1, keepdim=True).rsqrt()", "torch.ones(1, 3)", "1e20 * x", "fault"),
    "normalize": ("nn.functional.normalize(x)", "torch.ones(1, 3)", "1e20 * x", "fault"),
    "power": ("x * (x * x).sum() ** -0.5", "torch.ones(3)", "1e20 * x", "fault"),
    "threshold": ("(x.log() > 0.5).float()", "torch.ones(3)", "-x", "fault"),
    "top_k": ("x.sqrt().topk(2).indices", "torch.ones(3)", "-x", "fault"),
}


@pytest.mark.parametrize("case", TORCH)
def test_torch_compile(case):
    body, harmless, harmful, verdict = TORCH[case]
    path = script(f"""
        @torch.compile(backend="aot_eager")
        def f(x):
            return {body}  # born

        x = {harmless}
        for _ in range(300):
            f(x).tolist()
        f({harmful}).tolist()
        """)
    assert_blamed(watch(path), path, verdict)


@pytest.mark.parametrize("norm", ["layer_norm(x, (3,))", "group_norm(x[None], 1)", "rms_norm(x, (3,))"])
def test_a_variance_that_overflows_inside_a_norm(norm):
    path = script(f"""
        for size in 1e18, 1.5e19:
            x = torch.tensor([[size, -size, 1.0]])
            print(nn.functional.{norm}.tolist())  # born
        """)
    finding = assert_blamed(watch(path), path, cause="absorbed-overflow")
    assert finding["birth"]["count"] == 1


@pytest.mark.parametrize("op", ["maximum", "logaddexp", "add"])
def test_an_overflow_that_meets_a_mask_is_blamed_unless_the_mask_decides_the_result(op):
    path = script(f"""
        scores = torch.tensor([-300.0, 1.0]).half() * 300  # born
        print(torch.{op}(torch.tensor([-math.inf, 0.0]).half(), scores).tolist())
        """)
    report = watch(path)
    if op == "add":
        assert report["verdict"] == "healthy", report
    else:
        assert_blamed(report, path, op="mul")


def test_a_divisor_that_shrinks_for_hundreds_of_calls():
    path = script("""
        @torch.compile(backend="aot_eager")
        def f(x, temperature):
            weights = torch.exp(x / temperature)
            return (weights / weights.sum() > 0.1).sum()  # born

        for call in range(500):
            count = f(torch.ones(3), torch.tensor(0.988**call))
        print(count.item())
        """)
    # The sum overflows in an earlier call than its terms do.
    assert_blamed(watch(path), path, op="sum", cause="absorbed-overflow")


def test_a_package_of_aot_inductor_is_unchecked():
    path = script("""
        from torch._inductor import aoti_compile_and_package, aoti_load_package

        x = torch.ones(2) + 1
        package = aoti_compile_and_package(torch.export.export(nn.ReLU(), (x,)), package_path="model.pt2")
        print(aoti_load_package(package)(x))
        """)
    report = watch(path)
    assert report["verdict"] == "unchecked"
    assert any("AOTInductor" in what for what in gaps(report))


def test_a_nan_in_a_region_that_cannot_be_replayed_is_unchecked():
    path = script("""
        from torch.testing._internal.two_tensor import TwoTensor

        scores = torch.zeros(3) / 0
        torch.compile(lambda x, y: (x.argmax(), y + 1), backend="aot_eager")(
            scores, TwoTensor(torch.ones(1), torch.ones(1))
        )
        """)
    report = watch(path)
    assert report["verdict"] == "unchecked"
    assert any("TORCH_COMPILE_DISABLE" in what for what in gaps(report))


JAX_PRELUDE = "import jax, jax.numpy as jnp; from jax import lax\n"
SOLVER = "lax.while_loop(lambda y: jnp.sqrt(x - y * y) > 1e-3, lambda y: y + 1, 10.0)"
JAX = {
    "minimum": ("jnp.minimum(x * x, 65504.0)", "jnp.float16([300, 2])", "warning"),
    "clip": ("jnp.clip(jnp.exp(x), 0, 3e38)", "jnp.float32([100, 2])", "warning"),
    "low_bound": ("jnp.minimum(x * x, 6.0)", "jnp.float16([300, 2])", "healthy"),
    "threshold": ("jnp.log(x) > 0.5", "-jnp.ones(3)", "fault"),
    "digitize": ("jnp.digitize(jnp.sqrt(x), jnp.arange(3.0))", "jnp.float32([1, -1])", "fault"),
    "search": ("jnp.searchsorted(jnp.arange(3.0), jnp.sqrt(x))", "jnp.float32([1, -1])", "fault"),
    "search_past_the_end": ("jnp.searchsorted(jnp.arange(3.0), 1 / x)", "jnp.float32([1, 0])", "healthy"),
    "filter": ("jnp.where(jnp.log(x) > 0.5, x, 0)", "-jnp.ones(3)", "healthy"),
    "loop": (SOLVER, "2.0", "fault"),
    "mapped_loop": (f"jax.vmap(lambda x: {SOLVER})(x)", "jnp.float32([121, 2])", "fault"),
    "carried_error": (
        "lax.while_loop(lambda c: c[1] > 1e-3, lambda c: (c[0] - 1, jnp.sqrt(c[0])), (x, 1.0))[0]",
        "2.5",
        "fault",
    ),
    "loop_that_ends": (SOLVER, "121.0", "healthy"),
}


@pytest.mark.parametrize("case", JAX)
def test_jax(case):
    body, x, verdict = JAX[case]
    path = script(f"f = jax.jit(lambda x: {body})  # born\nf({x}).tolist()", prelude=JAX_PRELUDE)
    report = watch(path, framework="jax")
    assert report["verdict"] == verdict, report
    if verdict != "healthy":
        assert_blamed(report, path, verdict)


def test_a_nan_in_a_jax_function_that_cannot_be_replayed_is_unchecked():
    body = "jax.jit(lambda x: jnp.log(jax.pure_callback(lambda x: x, x, x)).argmax())(-jnp.ones(2)).item()"
    assert watch(script(body, prelude=JAX_PRELUDE), framework="jax")["verdict"] == "unchecked"


TF_PRELUDE = "import keras, numpy as np, tensorflow as tf; v1 = tf.compat.v1\n"
XLA = {
    "sampler": ("tf.argmax(tf.math.log(x) + tf.random.uniform([3]))", "tf.ones(3)", "-x", "fault"),
    "counter": ("tf.argmax(tf.sqrt(x)) + calls.assign_add(1)", "tf.ones(3)", "-x", "fault"),
    "top_k": ("tf.math.top_k(tf.sqrt(x)).indices", "tf.ones(3)", "-x", "fault"),
    "threshold": ("tf.math.log(x) > 0.5", "tf.ones(3)", "-x", "fault"),
    "norm": ("x * tf.math.rsqrt(tf.reduce_sum(x * x))", "tf.ones(3)", "1e20 * x", "fault"),
    "clamp": ("tf.minimum(x * x, 65504.0)", "tf.ones(3, tf.float16)", "300 * x", "warning"),
}


@pytest.mark.parametrize("case", XLA)
def test_xla(case):
    body, harmless, harmful, verdict = XLA[case]
    path = script(
        f"""
        calls = tf.Variable(0, dtype=tf.int64, trainable=False)

        @tf.function(jit_compile=True, autograph=False)
        def f(x):
            return {body}  # born

        x = {harmless}
        for _ in range(300):
            f(x).numpy()
        f({harmful}).numpy()
        """,
        prelude=TF_PRELUDE,
    )
    assert_blamed(watch(path, framework="tensorflow"), path, verdict)


def test_a_variable_that_grows_under_xla():
    path = script(
        """
        total = tf.Variable(tf.zeros(2))

        @tf.function(jit_compile=True, autograph=False)
        def f():
            odds = tf.exp(total.assign_add([0.3, 0.3]))
            return odds / tf.reduce_sum(odds) > 0.4  # born

        for _ in range(500):
            f().numpy()
        """,
        prelude=TF_PRELUDE,
    )
    assert_blamed(watch(path, framework="tensorflow"), path, op="sum")  # it overflows before exp does


TF_SOLVER = (
    "tf.while_loop(lambda y: tf.sqrt({} - y * y) > 1e-3, lambda y: [y + 1], [10.0], maximum_iterations=9)[0]"
)


@pytest.mark.parametrize("wrap", ["tf.function", "tf.function(jit_compile=True)"])
@pytest.mark.parametrize(("limit", "verdict"), [(2.0, "fault"), (121.0, "healthy")])
def test_a_nan_that_ends_a_tensorflow_loop(wrap, limit, verdict):
    path = script(
        f"{wrap}(lambda x: {TF_SOLVER.format('x')})(tf.constant({limit})).numpy()", prelude=TF_PRELUDE
    )
    report = watch(path, framework="tensorflow")
    assert report["verdict"] == verdict, report


def test_a_comparison_that_filters_in_a_later_probe():
    path = script(
        """
        level = tf.Variable([1.0, 2.0])

        @tf.function
        def f(x):
            is_valid = tf.math.log(x) > 0.5
            level.assign(tf.where(is_valid, x * 2, x + 1))
            return tf.where(is_valid, level * 2, level + 1)

        print(f(tf.constant([-1.0, -2.0])).numpy())
        """,
        prelude=TF_PRELUDE,
    )
    assert watch(path, framework="tensorflow")["verdict"] == "healthy"


@pytest.mark.parametrize("wrap", ["(lambda f: f)", "tf.function"])
@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("tf.cast(tf.math.log(x) > 0.5, tf.float32)", "fault"),
        ("tf.where(tf.math.log(x) > 0.5, x, 0.0)", "healthy"),
        ("tf.reduce_any(tf.logical_and(tf.math.log(x) > 0.5, x < 0))", "fault"),
        ("tf.reduce_mean(tf.cast(tf.equal(tf.math.log(x) > 0.5, [True, False, True]), tf.float32))", "fault"),
        ("tf.where(tf.logical_and(tf.math.log(x) > 0.5, x < 0), x, 0.0)", "healthy"),
        ("tf.searchsorted([0.0, 1.0], tf.math.log(x))", "fault"),
        ("tf.io.serialize_tensor(tf.math.log(x))", "fault"),
        ("x * (x * x + 1) ** -0.5", "fault"),
    ],
)
def test_tensorflow_graphs_agree_with_eager_ops(wrap, body, verdict):
    path = script(f"{wrap}(lambda x: {body})(tf.fill([3], -1e20)).numpy()", prelude=TF_PRELUDE)
    assert watch(path, framework="tensorflow")["verdict"] == verdict


# What follows `y = log(x * w)`, and the verdict.
SESSIONS = {
    "result": ("y.eval({x: [-1, 1]})", "fault"),
    "index": ("tf.argmax(y).eval({x: [-1, 1]})", "fault"),
    "fine": ("y.eval({x: [2, 1]})", "unchecked"),
}


@pytest.mark.parametrize("case", SESSIONS)
def test_interactive_session(case):
    last, verdict = SESSIONS[case]
    path = script(
        f"""
        with tf.Graph().as_default():
            x, w = v1.placeholder(tf.float32, [2]), tf.Variable(2.0)
            y = tf.math.log(x * w)  # born
            session = v1.InteractiveSession()
            session.run(w.initializer)
            {last}
            session.close()
        """,
        prelude=TF_PRELUDE,
    )
    report = watch(path, framework="tensorflow")
    assert report["verdict"] == verdict, report
    if verdict == "fault":
        assert_blamed(report, path, op="log")


SAVES = {
    "checkpoint": "tf.train.Checkpoint(scale=scale).write('saved')",
    "in_function": "tf.function(lambda: tf.train.Checkpoint(scale=scale).write('saved'))()",
    "saved_model": "module = tf.Module(); module.scale = scale; tf.saved_model.save(module, 'saved')",
    "numpy": "np.save('saved', scale.numpy())",
    "keras": """layer = keras.layers.Dense(2, bias_initializer=lambda *_, **__: logs)
model = keras.Sequential([keras.Input((1,)), layer])
model.save_weights('saved.weights.h5')""",
}


@pytest.mark.parametrize("way", SAVES)
def test_a_saved_variable_is_a_result(way):
    body = f"logs = tf.math.log([1.0, -1.0])  # born\nscale = tf.Variable(logs)\n{SAVES[way]}"
    path = script(body, prelude=TF_PRELUDE)
    assert_blamed(watch(path, framework="tensorflow"), path, op="log")


ONNX_PRELUDE = """
import numpy as np, onnx, onnxruntime
def run(body, type, *feeds):
    text = '<ir_version: 10, opset_import: ["" : 21]>'
    text += f'g (float[3] x) => ({type} y) <float c = {{2}}> {{{body}}}'
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    for x in feeds:
        session.run(None, {"x": np.float32(x)})
gaps, nothing = [1, np.nan, 2], [np.nan] * 3
"""
ONNX = {
    "nothing_but_gaps": ("'z = Mul(x, c) y = Sigmoid(z)', 'float[3]', *[gaps] * 300, nothing", "warning"),
    "some_gaps": ("'z = Mul(x, c) y = Sigmoid(z)', 'float[3]', gaps", "healthy"),
    "threshold": ("'z = Log(x) y = Greater(z, c)', 'bool[3]', [1] * 3, [-1] * 3", "fault"),
    "loop": (
        """'''n = Constant <value = int64 {9}> () go = Constant <value = bool {1}> ()
        s = ReduceSum <keepdims = 0> (x)
        y = Loop(n, go, s) <body = b (int64 i, bool on, float v) => (bool more, float w) {
            w = Sub(v, c) r = Sqrt(w) zero = Sub(c, c) more = Greater(r, zero) }>''', 'float', [1] * 3""",
        "fault",
    ),
    "late_maximum": ("'z = Sqrt(x) y = ReduceMax(z)', 'float[1]', *[[1] * 3] * 300, [1, -1, 1]", "fault"),
}


@pytest.mark.parametrize("case", ONNX)
def test_onnx_runtime(case):
    arguments, verdict = ONNX[case]
    report = watch(script(f"run({arguments})", prelude=ONNX_PRELUDE), framework="onnxruntime")
    assert report["verdict"] == verdict, report
