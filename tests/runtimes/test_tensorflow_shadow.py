"""Lost digits in TensorFlow's eager ops and functions, and in Keras."""

import pytest
from harness import line_in, script
from harness import watch as watch_in

PRELUDE = """
import keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = tf.constant(rng.uniform(0, 4, 64), tf.float32)
def show(value):
    print(np.asarray(value, np.float64).tobytes().hex())
"""

# Each line that ends in `# lost` has to be named.
FAULTS = {
    "eager": """
moved = tf.cast(x + 20000, tf.float16)  # lost
show((tf.cast(tf.identity(tf.reshape(moved, [8, 8])), tf.float32) - 20000).numpy())

far = tf.constant(x.numpy() + 9000)
variance = tf.reduce_mean(far * far) - tf.reduce_mean(far) ** 2  # lost
show(float(variance))

total, term = tf.Variable(0, dtype=tf.bfloat16), tf.constant(0.3, tf.bfloat16)
for _ in range(700):
    total.assign_add(term)  # lost
print(total)
""",
    "functions": """
@tf.function
def rotate(positions):
    angle = tf.cast(positions, tf.bfloat16) * 0.75  # lost
    return tf.cos(angle)
show(rotate(tf.range(4000, 4064)) * 2)

@tf.function(jit_compile=True)
def spread(values):
    return tf.reduce_mean(values * values) - tf.reduce_mean(values) ** 2  # lost
show(spread(tf.constant(x.numpy() + 9000)))

total = tf.Variable(2048, dtype=tf.float16)
@tf.function
def gather(term):
    total.assign_add(term)  # lost
for _ in range(400):
    gather(tf.constant(0.9, tf.float16))
show(total.numpy())
""",
    "predict": """
class Waves(keras.layers.Layer):
    def call(self, times):
        angle = keras.ops.cast(times, 'bfloat16') * 0.75  # lost
        return keras.ops.cast(keras.ops.sin(angle), 'float32')
model = keras.Sequential([keras.Input([8]), Waves(), keras.layers.Dense(4)])
show(model.predict(rng.uniform(3000, 4000, (32, 8)), verbose=0))
""",
    "fit": """
class Centre(keras.layers.Layer):
    def call(self, readings):
        packed = keras.ops.cast(readings, 'bfloat16')  # lost
        return keras.ops.cast(packed, 'float32') - 1000
model = keras.Sequential([keras.Input([8]), Centre(), keras.layers.Dense(1)])
model.compile('adam', 'mse')
readings = rng.normal(1000, 1.6, (64, 8))
show(model.fit(readings, np.zeros((64, 1)), verbose=0).history['loss'])
""",
}

TRAINING = """
keras.mixed_precision.set_global_policy({policy!r})
layers = keras.layers
options = {options!r}
hidden = [layers.Dense(32, 'relu'), layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(32)]
optimizer = 'adam'
if 'jit_compile' in options:  # which takes long to compile
    hidden, optimizer = hidden[:1], 'sgd'
model = keras.Sequential([keras.Input([16]), *hidden, layers.Dense(4, dtype='float32')])
model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True), **options)
data = rng.normal(size=(128, 16)).astype(np.float32)
show(model.fit(data, data[:, :4].argmax(1), epochs=2, verbose=0).history['loss'])
show(model.predict(data, verbose=0))
for variable in model.variables:
    show(variable.numpy())
show(tf.random.normal([4]))
"""


def watch(path, mode="native", **options):
    return watch_in(path, mode, framework="tensorflow", **options)


@pytest.mark.parametrize("case", FAULTS)
def test_the_lines_that_lose_digits_are_named_and_results_are_unchanged(case):
    path = script(FAULTS[case], prelude=PRELUDE)
    report = watch(path)
    lost = {number for number, line in enumerate(path.read_text().splitlines(), 1) if line.endswith("# lost")}
    assert report["verdict"] == "fault", report
    assert {line_in(finding, path) for finding in report["findings"]} == lost
    assert not report["unwatched"]
    assert report["stdout"] == watch(path, None)["stdout"]


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ("mixed_float16", {}),
        ("mixed_bfloat16", {"jit_compile": True}),
        ("mixed_bfloat16", {"run_eagerly": True}),
    ],
)
def test_mixed_precision_training_is_quiet_and_unchanged(policy, options):
    path = script(TRAINING.format(policy=policy, options=options), prelude=PRELUDE)
    report = watch(path, level="shadow")
    assert report["verdict"] == "healthy", report
    assert report["shadowed_ops"] > 100
    assert report["stdout"] == watch(path, None)["stdout"]


def test_state_and_random_numbers_are_never_touched_twice():
    body = """
    calls, count = [], tf.Variable(0.0)
    generator = tf.random.Generator.from_seed(1)
    batches = iter(tf.data.Dataset.range(100))
    @tf.function
    def own_state():
        return count.assign_add(1.5) * generator.normal([4])
    @tf.function
    def draws():
        return x * tf.random.normal([64], seed=3)
    @tf.function
    def reads():
        return x * tf.cast(next(batches), tf.float32)
    @tf.function
    def calls_python():
        return tf.numpy_function(lambda v: calls.append(1) or v, [x * 3], tf.float32, stateful=False)
    for _ in range(3):
        for function in (own_state, draws, reads, calls_python):
            show(function() * 1.1)
        show(tf.random.normal([4], seed=3) * 1.1)
        show(tf.nn.fractional_avg_pool(tf.reshape(x, [1, 8, 8, 1]), [1, 1.4, 1.4, 1], seed=5)[0])
        show(tf.raw_ops.InplaceAdd(x=x, i=[0], v=[1.1]))
    print(len(calls), count.numpy())
    """
    path = script(body, prelude=PRELUDE)
    report = watch(path, level="shadow")
    assert not report["findings"], report
    assert report["stdout"] == watch(path, None)["stdout"]


def test_the_shadow_keeps_neither_batches_nor_functions_alive():
    body = """
    import gc, resource, weakref
    def graph_of_a_step():
        weights = tf.Variable(x)
        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(weights * weights)
            return tape.gradient(loss, weights)
        step()
        return weakref.ref(step.get_concrete_function().graph)
    graph = graph_of_a_step()
    total, before = tf.zeros([]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(100):
        total += tf.reduce_sum(tf.constant(np.ones(1 << 20, np.float32)))
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100 << 10
    gc.collect()
    assert graph() is None
    """
    assert watch(script(body, prelude=PRELUDE))["verdict"] == "healthy"


def test_a_gradient_that_underflows_is_a_warning():
    body = """
    weights = tf.Variable(rng.normal(size=64).astype(np.float32))
    with tf.GradientTape() as tape:
        scores = tf.cast(tf.cast(weights, tf.float16), tf.float32)  # lost
        loss = tf.reduce_mean(scores * x) * 1e-7
    tape.gradient(loss, weights)
    """
    finding = watch(script(body, prelude=PRELUDE))["findings"][0]
    assert (finding["cause"], finding["phase"]) == ("underflow", "backward")
