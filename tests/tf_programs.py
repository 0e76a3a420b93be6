"""TensorFlow programs that are healthy or go wrong on the line marked `# born`, each dumped in several ways.

`python tf_programs.py FOLDER [NAME…]` writes FOLDER/NAME-HOW. The labels are model-labelled.
"""

import contextlib
import inspect
import itertools
import sys
from dataclasses import dataclass

import numpy as np

HOWS = [
    "graph-FULL_HEALTH",
    "graph-CURT_HEALTH",
    "graph-FULL_TENSOR",
    "eager-CONCISE_HEALTH",
    "eager-FULL_TENSOR",
]
GRAPHS = HOWS[:3]
PROGRAMS = {}


@dataclass
class Program:
    function: object
    hows: list
    verdict: str
    fields: dict

    @property
    def line(self):
        lines, first = inspect.getsourcelines(self.function)
        return next((first + at for at, line in enumerate(lines) if line.rstrip().endswith("# born")), None)


def program(verdict, hows=HOWS, **fields):
    return lambda function: PROGRAMS.setdefault(function.__name__, Program(function, hows, verdict, fields))


def train(wrap, loss_of, batches, shape=(4, 4), rate=0.01):
    w = tf.Variable(np.random.default_rng(0).normal(size=shape).astype("f"))

    @wrap
    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(w, x)
        w.assign_sub(rate * tape.gradient(loss, w))
        return loss

    for batch in batches:
        step(tf.constant(batch))


def batches(count=3, at=None, row=None):
    data = np.random.default_rng(1).uniform(0.5, 1.5, (count, 4, 4)).astype("f")
    if at is not None:
        data[at, 2] = row
    return data


def attend(x, w):
    scores = x @ w + np.triu(np.full((4, 4), -np.inf, "f"), 1)
    return tf.nn.softmax(scores) @ x


@program("healthy")
def causal_mask(wrap):
    train(wrap, lambda w, x: tf.reduce_mean(attend(x, w) ** 2), batches())


@program("fault", op="log", phase="forward", step=2)
def log_of_zero_after_masks(wrap):
    def loss(w, x):
        hidden = attend(x, w)
        return tf.reduce_mean(hidden * tf.math.log(tf.reduce_sum(x, -1)))  # born

    train(wrap, loss, batches(4, at=2, row=0))


@program("fault", op="softmax", cause="fully-masked-row", step=1)
def fully_masked_row(wrap):
    def loss(w, x):
        scores = tf.where(x > 0, x @ w, -np.inf)
        return tf.reduce_mean(tf.nn.softmax(scores) ** 2)  # born

    train(wrap, loss, batches(at=1, row=0))


@program("fault", GRAPHS[:1], op="sqrt", phase="forward")
def names_that_tensorflow_uses_too(wrap):
    def pick(x):
        with tf.name_scope("gradients"), tf.name_scope("x_grad"):
            return tf.argmax(tf.sqrt(x))  # born

    pick.__name__ = "Dataset_pick"
    wrap(pick)(tf.constant([1.0, -1.0]))


@program("fault", op="sqrt", phase="backward", cause="sqrt-gradient-at-zero", step=1)
def sqrt_at_zero(wrap):
    def loss(w, x):
        other = tf.sqrt(tf.reduce_sum(w**2))
        squared = tf.reduce_sum((x @ w) ** 2, -1)
        return tf.reduce_mean(tf.sqrt(squared)) + other  # born

    train(wrap, loss, batches(at=1, row=0))


@program("fault", op="input", phase="input", cause="nan-in-input", step=1, hows=[HOWS[0], HOWS[2]])
def nan_in_a_batch(wrap):
    train(wrap, lambda w, x: tf.reduce_mean(((x / 255.0) @ w) ** 2), batches(at=1, row=np.nan))


@program("fault", op="input", phase="input", step=1)
def nan_into_a_layer(wrap):
    train(wrap, lambda w, x: tf.reduce_mean((x @ w) ** 2), batches(at=1, row=np.nan))


@program("fault", op="exp", phase="forward", step=1, hows=[HOWS[0], *HOWS[2:]])
def hand_written_softmax(wrap):
    def loss(w, x):
        powers = tf.exp(tf.abs(x @ w))  # born
        return tf.reduce_mean((powers / tf.reduce_sum(powers, -1, keepdims=True)) ** 2)

    train(wrap, loss, batches(at=1, row=500))


@program("healthy")
def guarded_ratio_and_missing_labels(wrap):
    def loss(w, x):
        ratio = x / tf.round(x - 0.6)
        clean = tf.where(tf.math.is_finite(ratio), ratio, 0.0)
        labels = tf.where(tf.math.is_nan(x), 0.0, x)
        return tf.reduce_mean((clean @ w - labels) ** 2)

    train(wrap, loss, batches(at=1, row=np.nan))


@program("fault", op="log", phase="backward", cause="where-gradient-trap")
def where_trap(wrap):
    def loss(w, x):
        y = (x @ w) ** 2
        return tf.reduce_mean(tf.where(y > 0, tf.math.log(y), 0.0))  # born

    train(wrap, loss, batches(at=1, row=0))


@program("healthy")
def masked_logits_are_returned(wrap):
    mask = wrap(lambda x: tf.where(x > 1, x, -np.inf))
    for batch in batches():
        logits = mask(tf.constant(batch))
        tf.argmax(logits, -1)


@program("fault", op="sqrt", phase="forward", step=None)
def inference_only(wrap):
    @wrap
    def spread(x):
        variance = tf.reduce_mean(x**2, -1) - tf.reduce_mean(x, -1) ** 2 - 1
        return tf.sqrt(variance) * 2  # born

    spread(tf.constant(batches()[0]))


@program("fault", op="div", hows=[HOWS[0], *HOWS[2:]])
def nan_picks_a_class(wrap):
    @wrap
    def classify(x):
        shares = x / tf.reduce_sum(x, -1, keepdims=True)  # born
        return tf.argmax(shares, -1)

    classify(tf.constant(batches(at=0, row=0)[0]))


@program("fault", op="div")
def inside_a_loop_and_a_branch(wrap):
    @wrap
    def run(x):
        def body(i, total):
            share = tf.cond(i > 1, lambda: total / (2.0 - tf.cast(i, "float32")), lambda: total)  # born
            return i + 1, share * 0.5 + attend(x, x)

        return tf.reduce_sum(tf.while_loop(lambda i, _: i < 4, body, (0, x))[1] * (x - 1))

    run(tf.constant(batches()[0]))


@program("fault", op="log")
def across_functions(wrap):
    first = wrap(lambda x: tf.math.log(x - 1) + 1)  # born
    second = wrap(lambda x: tf.reduce_sum(tf.sqrt(x * x)))
    second(tf.identity(first(tf.constant(batches()[0]))))


@program("warning", hows=["graph-CURT_HEALTH"])
def a_flag_picks_a_class(wrap):
    nan_picks_a_class.function(wrap)


@program("warning", hows=[HOWS[0], HOWS[3]])
def an_overflow_ties_in_argmax(wrap):
    wrap(lambda x: tf.argmax(tf.exp(x), -1))(tf.constant(batches(at=0, row=500)[0]))


@program("fault", op="pow", cause="overflow", hows=[HOWS[2], HOWS[4]])
def a_power_overflows_beside_zeros(wrap):
    total = wrap(lambda x: tf.reduce_sum((x * 1e20) ** 2))  # born
    total(tf.constant(batches(at=0, row=0)[0]))


@program("fault", op="mul", cause="mask-turned-nan", hows=[HOWS[0], *HOWS[2:]])
def a_mask_times_zero(wrap):
    def loss(w, x):
        scores = tf.where(x > 0, x @ w, -np.inf)
        return tf.reduce_mean(scores * x)  # born

    train(wrap, loss, batches(at=1, row=0))


@program("fault", op="input")
def data_with_nan_is_summed(wrap):
    total = wrap(lambda x: tf.reduce_sum(x * 2))
    for batch in tf.data.Dataset.from_tensor_slices(batches(at=1, row=np.nan)):
        total(batch)


@program("fault", cause="birth-not-recorded", hows=GRAPHS)
def tape_around_a_function(wrap):
    @wrap
    def norm(y):
        return tf.sqrt(tf.reduce_sum(y * y, -1))

    train(lambda step: step, lambda w, x: tf.reduce_mean(norm(x @ w)), batches(at=1, row=0))


@program("fault", op="log", hows=GRAPHS)
def caught_by_check_numerics(wrap):
    checked = wrap(lambda x: tf.debugging.check_numerics(tf.math.log(x) * 2, "log"))  # born
    with contextlib.suppress(tf.errors.InvalidArgumentError):
        checked(tf.constant(batches(at=0, row=0)[0]))


@program("fault", hows=[HOWS[0], HOWS[3]], phase="forward")
def divergence(wrap):
    train(wrap, lambda w, x: tf.reduce_mean((x @ w) ** 2), batches(30), rate=100)  # born


@program("fault", op="log", phase="forward", cause="log-of-zero", step=1)
def a_loss_for_each_row(wrap):
    train(wrap, lambda w, x: -tf.math.log((x @ w) ** 2), batches(at=1, row=0))  # born


# No step: TensorFlow may record an update after the next iteration's first ops.
@program("fault", op="log", phase="forward", cause="log-of-zero", hows=GRAPHS)
def many_steps_in_one_call(wrap):
    w = tf.Variable(batches()[0])

    @tf.function
    def run(data):
        for x in data:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.math.log(x @ w))  # born
            w.assign_sub(0.01 * tape.gradient(loss, w))

    run(tf.data.Dataset.from_tensor_slices(batches(at=1, row=0)))


@program("fault", op="div", hows=[HOWS[0], *HOWS[2:]])
def nan_is_cast_to_bytes(wrap):
    quantise = wrap(lambda x: tf.cast(x / tf.reduce_max(x, -1, keepdims=True) * 255, "uint8"))  # born
    quantise(tf.constant(batches(at=0, row=0)[0]))


@program("fault", op="sqrt")
def nan_is_scattered_into_a_variable(wrap):
    table = tf.Variable(tf.ones(4))

    @wrap
    def add(x):
        table.scatter_nd_add([[0]], tf.sqrt(x - 2))  # born

    add(tf.ones(1))


@program("fault", op="sqrt", hows=HOWS[3:])
def keras_adam_by_hand(_):
    w, optimizer = tf.Variable(batches()[0]), tf.keras.optimizers.Adam()
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.sqrt(w - 1))  # born
    optimizer.apply_gradients([(tape.gradient(loss, w), w)])


@program("healthy", hows=GRAPHS[:2])
def keras_attention_and_recurrence(_):
    layers = tf.keras.layers
    tokens = tf.keras.Input((4,), dtype="int32")
    x = layers.Embedding(9, 4, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2, dropout=0.1)(x, x, use_causal_mask=True))
    model = tf.keras.Model(tokens, layers.Dense(3, "softmax")(layers.BatchNormalization()(layers.GRU(4)(x))))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=False)
    model.fit(np.array([[1, 2, 0, 0], [3, 4, 5, 6]] * 2), np.array([0, 2, 1, 1]), batch_size=2, verbose=0)


@program("fault", op="log", hows=GRAPHS)
def in_the_data_pipeline(_):
    data = tf.data.Dataset.from_tensor_slices(batches(at=1, row=-1))
    data = data.map(lambda x: tf.math.log(x))  # born
    total = tf.function(lambda x: tf.reduce_sum(x * 2))
    for batch in data:
        total(batch)


def fit(loss, dtype="float32", optimizer=None, scale=1):
    keras = tf.keras
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "relu", dtype=dtype), keras.layers.Dense(4, dtype=dtype)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(optimizer or keras.optimizers.Adam(), loss, jit_compile=False)
    x = batches(4, at=2, row=0).reshape(-1, 4)
    model.fit(x, x * scale, batch_size=4, shuffle=False, verbose=0)


@program("healthy", hows=GRAPHS[:2])
def keras_fit(_):
    fit("mse")


@program("fault", op="div", step=2, hows=GRAPHS[:2])
def keras_fit_with_a_relative_error(_):
    fit(lambda truth, guess: tf.abs(guess - truth) / truth)  # born


@program("healthy", hows=GRAPHS[:1])
def keras_loss_scaling(_):
    optimizers = tf.keras.optimizers
    fit("mse", "mixed_float16", optimizers.LossScaleOptimizer(optimizers.SGD(), 2.0**18), scale=3)


@program("fault", op="log", hows=[HOWS[0], HOWS[2]])
def argument_of_a_call_op(wrap):
    x = tf.math.log(tf.constant([0.0, 1.0]))  # born
    function = wrap(lambda v: v - v).get_concrete_function(tf.TensorSpec([2]))
    function.add_to_graph()
    tf.raw_ops.PartitionedCall(args=[x], Tout=[tf.float32], f=function)


def dump_v2(name, how, root, ring=-1):
    style, mode = how.split("-")
    writer = tf.debugging.experimental.enable_dump_debug_info(root, mode, circular_buffer_size=ring)
    PROGRAMS[name].function(tf.function(autograph=False) if style == "graph" else lambda function: function)
    writer.FlushNonExecutionFiles()
    writer.FlushExecutionFiles()
    tf.debugging.experimental.disable_dump_debug_info()


def dump_rings(folder):
    for name in "causal_mask", "log_of_zero_after_masks":
        for style, size in itertools.product(("graph", "eager"), range(1, 140, 9)):
            dump_v2(name, f"{style}-FULL_HEALTH", f"{folder}/ring-{name}-{style}-{size}", size)


def dump_lost_faults(folder):
    """In each, a buffer of the given size drops the only bad call or turn of a loop."""

    def calls(count):
        classify = tf.function(lambda x: tf.argmax(tf.math.log(x) * 2.0 + 1.0), autograph=False)
        batches = [tf.constant([1.0, -2.0])] + [tf.constant([1.0, 2.0])] * count
        return lambda: [classify(batch) for batch in batches]

    @tf.function(autograph=False)
    def loop():
        def turn(x, total):
            return x + 1, total + tf.argmax(tf.sqrt([x, x]))

        return tf.while_loop(lambda x, _: x < 400, turn, (-1.0, tf.constant(0, tf.int64)))[1]

    for name, body, ring in ("calls", calls(300), 1000), ("few_calls", calls(9), 24), ("loop", loop, 1000):
        root = f"{folder}/lost-{name}"
        tf.debugging.experimental.enable_dump_debug_info(root, "FULL_HEALTH", circular_buffer_size=ring)
        body()
        tf.debugging.experimental.disable_dump_debug_info()


# Each is the debug op, the nodes to watch, and the row of step 1's batch.
SESSIONS = {
    "healthy": ("DebugIdentity", None, 1),
    "bounded": ("DebugNumericSummary(lower_bound=-0.1;upper_bound=0.1)", None, 1),
    "gradient": ("DebugNumericSummary", None, 0),
    "muted": ("DebugNumericSummary(mute_if_healthy=true)", None, 0),
    "fed": ("DebugIdentity", None, np.nan),
    "counted": ("DebugNanCount", None, np.nan),
    "subset": ("DebugIdentity", "^(distance|loss)$", np.nan),
    "no_result": ("DebugIdentity", "^distance$", 1),
    "no_update": ("DebugIdentity", "^(x|distance|loss)$", 1),
    "counted_healthy": ("DebugNanCount", None, 1),
}


def dump_sessions(folder):
    from tensorflow.python.debug.lib import debug_utils

    v1 = tf.compat.v1
    for name, (debug_op, nodes, row) in SESSIONS.items():
        with tf.Graph().as_default() as graph, v1.Session() as session:
            x = v1.placeholder("float32", (4, 4), "x")
            w = v1.get_variable("w", initializer=batches()[0], use_resource=name == "gradient")
            distance = tf.sqrt(tf.reduce_sum((x @ w) ** 2, -1), "distance")
            loss = tf.reduce_mean(distance + tf.reduce_sum(attend(x, w)), name="loss")
            update = v1.train.GradientDescentOptimizer(0.01).minimize(loss)
            session.run(w.initializer)
            for step, batch in enumerate(batches(at=1, row=row)):
                options = v1.RunOptions()
                debug_utils.watch_graph(
                    options,
                    graph,
                    debug_op,
                    f"file://{folder}/session-{name}",
                    node_name_regex_allowlist=nodes,
                    tensor_dtype_regex_allowlist="float",
                    tolerate_debug_op_creation_failures=True,
                    global_step=step,
                )
                session.run([update, loss], {x: batch}, options)


if __name__ == "__main__":
    import tensorflow as tf

    folder, *names = sys.argv[1:]
    if not names:
        dump_sessions(folder)
        dump_rings(folder)
        dump_lost_faults(folder)
    for name in names or PROGRAMS:
        for how in PROGRAMS[name].hows:
            dump_v2(name, how, f"{folder}/{name}-{how}")
