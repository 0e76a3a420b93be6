"""Harm that leaves every result finite, in each place where TensorFlow shows whynan least."""

import json
import textwrap

import pytest
from harness import script, watch

# A program has `run(level)`, which is healthy for 1.1 and does harm for 0.9, and may have `prepare()`.
PRELUDE = """
import json, keras, numpy as np, tensorflow as tf, whynan
v1 = tf.compat.v1

def pick(x):  # a NaN decides
    return tf.argmax(tf.sqrt(x - 1) + 1, output_type=tf.int32)

def fade(x):  # an overflow of float32 becomes a wrong zero
    return tf.reduce_sum(1e20 / (1 + tf.square(1e20 * (1.1 - x))))

def normalise(x):  # an overflow of the variance, which nothing reads, becomes a wrong zero
    return v1.nn.fused_batch_norm(tf.reshape(1 + 1e22 * tf.nn.relu(1 - x), [2, 1, 1, 1]), [1.0], [0.0])[0]

def batches(level, count=120):  # the harm comes late, in an input like the earlier ones
    return [np.float32([1.15, level if tick == count - 3 else 1.1]) for tick in range(count)]

def call(function, level, count=120):
    for x in batches(level, count):
        function(tf.constant(x)).numpy()

def training(weight, hide):
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(weight - x))
        weight.assign_sub(0.1 * tape.gradient(loss, weight))
        return hide(x)
    return step

def prepare():
    pass

settings = {}
"""
DRIVER = """
for level in 1.1, 0.9:
    prepare()
    with whynan.watch(**settings) as watched:
        run(level)
    print(json.dumps(watched.to_dict()))
"""
OFF = 'tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})\n'
PLUGIN = 'import os; os.environ["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] = ""\n'


def calling(function, count=120):
    return f"def run(level):\n    call({function}, level, {count})\n"


def step(hide, options=""):
    return f"tf.function(training(tf.Variable([0.0, 0.0]), {hide}), autograph=False, {options})"


def older(function):
    return f"""
        def prepare():
            global function
            function = {function}
            call(function, 1.1, 1)
        def run(level):
            call(function, level)
    """


def in_session(hide, count):
    return f"""
        def run(level):
            with tf.Graph().as_default(), v1.Session() as session:
                x = v1.placeholder(tf.float32, [2])
                result = {step(hide, "jit_compile=True")}(x)
                session.run(v1.global_variables_initializer())
                for batch in batches(level, {count}):
                    session.run(result, {{x: batch}})
    """


def of_constants(expression):
    return f"""
        def run(level):
            constant = lambda: tf.constant([1.15, level])
            tf.function(lambda x: x * x + tf.cast({expression}, x.dtype), autograph=False)(tf.ones(2)).numpy()
    """


def summing(function):
    """Each term is finite, and the variable is reset outside the function that adds to it."""
    return f"""
        def run(level):
            total = tf.Variable([1.0, 1.0])
            def share(x):
                for _ in range(2):
                    total.assign_add(3e38 * tf.nn.relu(10 * (1 - x)))
                return 1e30 / total
            def step(x):
                result = tf.cond(x[0] > 0, lambda: share(x), lambda: x)
                total.assign([1.0, 1.0])
                return result
            call({function}, level)
    """


def counting(result, zeros=0):
    """The count of a metric overflows, and `result` divides by it. No sample of rounding may find that."""
    return f"""
        settings = {{"level": "sentinel"}}
        def run(level):
            mean = keras.metrics.Mean()
            update = tf.function(lambda x, weight: mean.update_state(x, weight), jit_compile=True)
            def add(x):
                update(tf.constant([x]), tf.constant([1.0 if level > 1 else 2e38]))
            result = {result}
            for x in [0.0] * {zeros} + [1e-3] * 2:
                add(x)
                result().numpy()
    """


def updating(update, wrap):
    """One op computes with what its variables hold, and stores the overflow."""
    return f"""
        def run(level):
            weight, slot = tf.Variable([1e18, 1.0]), tf.Variable([1.0, 1.0])
            def step(x):
                {update}
                return 1e30 / weight
            call({wrap}(lambda x: step(1 + 1e25 * tf.nn.relu(1 - x[1:]))), level, 4)
    """


def fitting(options, before=""):
    return f"""
        def model():
            made = keras.Sequential([keras.Input([2]), keras.layers.Dense(2), keras.layers.Dropout(0.1)])
            made.compile("adam", "mse", metrics=[lambda labels, _: fade(labels)], {options})
            return made
        def fit(made, level):
            labels = np.stack(batches(level, 8))
            made.fit(np.ones_like(labels), labels, batch_size=1, shuffle=False, verbose=0)
            return made
        def prepare():
            global trained
            trained = {before or None}
        def run(level):
            fit(trained or model(), level)
    """


NOT_INLINED = "experimental_attributes={'_noinline': True}"
SCALES = "weight.scatter_mul(tf.IndexedSlices(x, tf.constant([0])))"
ADAGRAD = (
    "tf.raw_ops.ResourceSparseApplyAdagrad(var=weight.handle, accum=slot.handle, lr=0.1, grad=x, indices=[1])"
)
# Each with the verdicts of its two runs.
WATCHED, REFUSED, UNPROBED = ("healthy", "fault"), ("healthy", "unchecked"), ("unchecked", "unchecked")
PROGRAMS = {
    "xla, overflow": (calling("tf.function(fade, jit_compile=True)"), WATCHED),
    "xla, overflow in a step": (calling(step("fade", "jit_compile=True")), WATCHED),
    "xla, overflow in fit": (fitting("jit_compile=True"), WATCHED),
    "session, few steps": (in_session("pick", 4), WATCHED),
    "session, many steps": (in_session("pick", 400), UNPROBED),
    "session, overflow": (in_session("fade", 120), UNPROBED),
    "optimiser off": (OFF + calling(step("pick")), WATCHED),
    "optimiser off, overflow": (OFF + calling("tf.function(fade)"), WATCHED),
    "optimiser off, fit": (OFF + textwrap.dedent(fitting("jit_compile=False")), WATCHED),
    "plug-in": (PLUGIN + calling(step("fade")), WATCHED),
    "plug-in, pipeline": (
        PLUGIN + "def run(level):\n    list(tf.data.Dataset.from_tensors([1.15, level]).map(pick))\n",
        UNPROBED,
    ),
    "older": (older(step("fade")), WATCHED),
    "older, fit": (fitting("jit_compile=False", "fit(model(), 1.1)"), WATCHED),
    "older, seeded": (older("tf.function(lambda x: fade(x) + tf.random.uniform([], seed=1))"), UNPROBED),
    "older, pipeline": (
        """
        def prepare():
            global rows, scale
            scale = tf.Variable(1.0)
            rows = tf.data.Dataset.from_tensors([1.05, 1.0]).map(lambda x: fade(x * scale))
        def run(level):
            scale.assign(level)
            sum(rows).numpy()
        """,
        WATCHED,
    ),
    "loaded, writes": (
        """
        def run(level):
            module = tf.Module()
            module.state = tf.Variable([0.0, 0.0])
            def update(x):
                module.state.assign(tf.sqrt(x - 1))
                return tf.size(x)
            module.update = tf.function(update, [tf.TensorSpec([2])], autograph=False)
            tf.saved_model.save(module, "saved")
            loaded = tf.saved_model.load("saved")
            call(loaded.update, level, 4)
        """,
        WATCHED,
    ),
    "not inlined": (calling(f"tf.function(lambda x: tf.function(pick, {NOT_INLINED})(x) + 1)"), WATCHED),
    "not inlined, with text": (
        calling(
            f"tf.function(lambda x: tf.function(lambda y, _: pick(y), {NOT_INLINED})(x, tf.as_string(x)))"
        ),
        REFUSED,
    ),
    "not lowered": (
        """
        from tensorflow.python.ops import control_flow_util_v2
        control_flow_util_v2._DISABLE_LOWER_USING_SWITCH_MERGE = True
        def run(level):
            call(tf.function(lambda x: tf.cond(x[0] > 0, lambda: pick(x), lambda: 0)), level, 4)
        """,
        UNPROBED,
    ),
    "switch_case": (
        calling("tf.function(lambda x: tf.switch_case(tf.size(x[x > 9]), [lambda: pick(x), lambda: 0]))", 4),
        WATCHED,
    ),
    "cond in a pipeline": (
        """
        def run(level):
            rows = tf.data.Dataset.from_tensor_slices(batches(level, 4))
            for row in rows.map(lambda x: tf.cond(x[0] > 0, lambda: fade(x), lambda: 0.0)):
                row.numpy()
        """,
        WATCHED,
    ),
    "index from a pipeline": (
        """
        def run(level):
            for row in tf.data.Dataset.from_tensor_slices(batches(level, 4)).map(pick).batch(2):
                row.numpy()
        """,
        WATCHED,
    ),
    "xla in a pipeline": (
        """
        def run(level):
            rows = tf.data.Dataset.from_tensor_slices(batches(level, 4))
            for row in rows.map(tf.function(pick, jit_compile=True)):
                row.numpy()
        """,
        WATCHED,
    ),
    "fused filters": (
        """
        def run(level):
            options = tf.data.Options()
            options.experimental_optimization.filter_fusion = True
            rows = tf.data.Dataset.from_tensor_slices(batches(level, 4)).with_options(options)
            sum(rows.filter(lambda x: x[0] > 0).filter(lambda x: pick(x) < 9)).numpy()
        """,
        UNPROBED,
    ),
    "loaded pipeline": (
        """
        import gc
        def prepare():
            module = tf.Module()
            total = lambda x: tf.data.Dataset.from_tensors(x).map(pick).batch(1).get_single_element()
            module.total = tf.function(total, [tf.TensorSpec([2])], autograph=False)
            tf.saved_model.save(module, "saved")
        def run(level):
            gc.collect()
            call(tf.saved_model.load("saved").total, level, 4)
        """,
        WATCHED,
    ),
    "a sum that overflows": (summing("step"), WATCHED),
    "a sum that overflows, xla": (summing("tf.function(step, jit_compile=True, autograph=False)"), WATCHED),
    "a sum that overflows, graph": (summing("tf.function(step, autograph=False)"), REFUSED),
    "a product that overflows": (updating(SCALES, ""), WATCHED),
    "a product that overflows, graph": (updating(SCALES, "tf.function"), WATCHED),
    "a slot that overflows": (updating(ADAGRAD, ""), WATCHED),
    "a slot that overflows, graph": (updating(ADAGRAD, "tf.function"), WATCHED),
    "floor division": (
        calling("tf.function(lambda x: 1e25 // tf.sqrt(1 + tf.square(1e20 * (1.1 - x))))", 4),
        WATCHED,
    ),
    "fused norm": (calling("normalise", 4), WATCHED),
    "fused norm, graph": (calling("tf.function(normalise)"), WATCHED),
    "fused norm, xla": (calling("tf.function(normalise, jit_compile=True)"), WATCHED),
    "a count that overflows, xla": (counting("tf.function(mean.result, jit_compile=True)"), WATCHED),
    "a count that overflows, graph": (counting("tf.function(mean.result)"), WATCHED),
    "a count that overflows while the total is 0": (
        counting("tf.function(mean.result, jit_compile=True)", zeros=300),
        REFUSED,
    ),
    "loop over a pipeline": (
        """
        def run(level):
            @tf.function
            def total(rows):
                count = 0
                for row in rows:
                    count += pick(row)
                return count
            total(tf.data.Dataset.from_tensor_slices(batches(level, 4))).numpy()
        """,
        WATCHED,
    ),
    "tiny fetch": (
        """
        def run(level):
            with tf.Graph().as_default(), v1.Session() as session:
                x = v1.placeholder(tf.float32, [2])
                session.run(pick(x), {x: [2, 3]})
                session.run(tf.cast(x, tf.int32), {x: [1, 1 if level > 1 else np.nan]})
        """,
        WATCHED,
    ),
    "folded": (of_constants("pick(constant())"), REFUSED),
    "folded, overflow in a call": (
        of_constants("tf.function(fade)(constant())"),
        REFUSED,
    ),
    "dropped": (calling("tf.function(lambda x: tf.argmax(tf.math.log(x - 1)))", 4), WATCHED),
    "dropped, falling, in a call": (
        calling(
            "tf.function(lambda x: tf.argmax(tf.function(lambda y: tf.tanh(tf.math.rsqrt(y)))(x - 1)))", 4
        ),
        WATCHED,
    ),
    "dropped, in a session": (
        """
        def run(level):
            with tf.Graph().as_default(), v1.Session() as session:
                x = v1.placeholder(tf.float32, [2])
                session.run(tf.argmin(tf.sqrt(x - 1)), {x: [1.15, level]})
        """,
        WATCHED,
    ),
    "indices of a sort": (
        calling("tf.function(lambda x: tf.math.top_k(tf.sqrt(x - 1), 2)[1] + 1)", 4),
        WATCHED,
    ),
    "comparison out of xla": (
        """
        count = tf.function(lambda x: tf.cast(tf.sqrt(x - 1) > 0.1, tf.int32), jit_compile=True)
        def run(level):
            tf.function(lambda x: count(x) + 1)(tf.fill([2], level)).numpy()
        """,
        WATCHED,
    ),
    "comparison into a graph": (
        """
        def run(level):
            fits = tf.sqrt(tf.fill([2], level) - 1) > 0.1
            tf.function(lambda given: tf.cast(given, tf.int32) + 1)(fits).numpy()
        """,
        REFUSED,
    ),
    "list with a mask": (
        """
        @tf.function
        def gather(x):
            rows = tf.TensorArray(tf.float32, 2).write(0, -tf.exp(500 * (1.1 - x)))
            return rows.write(1, tf.where(rows.read(0) < 1, -np.inf, x)).stack()
        def run(level):
            call(gather, level, 4)
        """,
        REFUSED,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_hidden_harm_is_never_healthy(name):
    body, expected = PROGRAMS[name]
    path = script(textwrap.dedent(body) + DRIVER, prelude=PRELUDE)
    reports = [json.loads(line) for line in watch(path, None, framework="tensorflow")["stdout"].splitlines()]
    gaps = [gap["what"] for report in reports for gap in report["unwatched"]]
    assert tuple(report["verdict"] for report in reports) == expected, gaps
    assert not any("failed" in what for what in gaps)


@pytest.mark.parametrize("is_prefetched", [False, True])
def test_a_pipeline_that_begins_while_the_gil_is_kept(is_prefetched):
    """The inner function is optimised by the thread that asks for its first element."""
    body = f"""
        import ctypes, threading
        from tensorflow.python.data.experimental.ops.testing import sleep
        (tf.ones(2) * 2).numpy()
        options = tf.data.Options()
        options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
        rows = tf.data.Dataset.from_tensors([1.15, 0.9]).apply(sleep(300_000))
        rows = rows.flat_map(lambda x: tf.data.Dataset.from_tensors(x).map(pick)).with_options(options)
        rows = iter(rows.prefetch(1) if {is_prefetched} else rows)
        threading.Timer(0.1, ctypes.PyDLL(None).usleep, [2_500_000]).start()
        next(rows).numpy()
    """
    report = watch(script(body, prelude=PRELUDE), framework="tensorflow")
    is_missed = report["verdict"] == "unchecked" and any("GIL" in gap["what"] for gap in report["unwatched"])
    assert report["verdict"] == "fault" or (is_prefetched and is_missed), report
