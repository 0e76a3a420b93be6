"""`whynan run` on TensorFlow and Keras."""

import functools

import pytest
from harness import TESTS, assert_as_labelled, assert_blamed, gaps, labels, run, script, watch

PRELUDE = "import keras, numpy as np, tensorflow as tf; keras.utils.set_random_seed(0)\n"
PROGRAMS = TESTS / "programs/tensorflow"

program = functools.partial(script, prelude=PRELUDE)
watched = functools.partial(watch, framework="tensorflow")


@pytest.mark.parametrize(("path", "label"), labels("zoo", "tensorflow") + labels(PROGRAMS, "tensorflow"))
def test_programs(path, label):
    report = watched(path)
    assert_as_labelled(report, path, label)
    assert not any("failed" in what for what in gaps(report))


def test_by_command():
    outcome = run(TESTS / "zoo/tf_hawkes_loop.py")
    (iteration,) = outcome.report["findings"][0]["iteration"]
    assert outcome.status == 1
    assert f"exp, node while/body/_1/while/Exp, in loop iteration {iteration}" in outcome.stderr
    assert 0 < iteration < 40


@pytest.mark.parametrize("name", ["mixed_precision_fit", "session_fed_midway", "xla_nested_decay"])
def test_results_are_unchanged(name):
    path = PROGRAMS / f"{name}.py"
    assert watched(path)["stdout"] == watched(path, None)["stdout"]


def test_a_fetched_random_op_keeps_its_state():
    path = program("""
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            size = tf.cast(tf.exp(tf.compat.v1.placeholder_with_default([1.0], [1])), tf.int32)
            noise = tf.raw_ops.RandomUniform(shape=size, dtype=tf.float32, seed=1)
            print(session.run(noise), session.run(noise * 2 + 1), session.run(noise))
    """)
    assert watched(path)["stdout"] == watched(path, None)["stdout"]


def test_a_replay_leaves_the_random_state_alone():
    path = program("""
        @tf.function(jit_compile=True)
        def mask():
            return tf.where(tf.random.uniform([8], seed=3) < 2, -np.inf, 0.0)
        mask()
        print(tf.random.uniform([8], seed=3).numpy())
    """)
    assert watched(path)["stdout"] == watched(path, None)["stdout"]


def test_a_saved_model_has_no_probes(tmp_path):
    path = program("""
        module = tf.Module()
        module.f = tf.function(lambda x: tf.exp(x) * 2 + x, input_signature=[tf.TensorSpec([2])])
        module.f(tf.ones(2))
        tf.saved_model.save(module, "saved")
    """)
    assert watched(path)["ops"] >= 3
    assert b"whynan" not in (tmp_path / "saved/saved_model.pb").read_bytes().lower()


def test_a_function_runs_plainly_and_under_xla():
    path = program("""
        @tf.function
        def f(x):
            return tf.sqrt(x * 2 - 1) + x  # born
        f(tf.ones(2))
        print(tf.function(lambda x: f(x) * 3, jit_compile=True)(tf.zeros(2)).numpy())
    """)
    assert_blamed(watched(path), path, op="sqrt", cause="sqrt-of-negative")


def test_with_the_optimiser_off_a_call_is_replayed():
    path = program("""
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
        @tf.function
        def f(x):
            return tf.math.log(x - 1) * 2  # born
        print(f(tf.zeros(2)).numpy())
    """)
    assert_blamed(watched(path), path, op="log")


def test_the_full_level_gives_the_same_verdict():
    path = TESTS / "zoo/tf_click_likelihood.py"
    fields = "op", "phase", "step", "cause", "stack"
    ops, full = (watched(path, level=level)["findings"][0] for level in ("ops", "full"))
    assert [ops[field] for field in fields[:-1]] == [full[field] for field in fields[:-1]]
    assert ops["stack"][0] == full["stack"][0]


def test_other_threads_and_other_callbacks():
    path = program("""
        import threading
        tf.debugging.enable_check_numerics()
        print(tf.function(lambda x: tf.split(x * 2, 2))(tf.ones(2)))
        tf.debugging.disable_check_numerics()
        def work():
            print(float(tf.sqrt(tf.constant(-1.0))))  # born
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    """)
    assert_blamed(watched(path), path, op="sqrt")


def test_stop_on_fault_comes_before_the_update():
    path = program("""
        weight = tf.Variable(0.0)
        with tf.GradientTape() as tape:
            loss = weight / weight  # born
        weight.assign_sub(tape.gradient(loss, weight))
        print("updated")
    """)
    report = watched(path, may_fail=True, stop_on_fault=True)
    assert_blamed(report, path, op="div")
    assert "StoppedOnFault" in report["error"] and not report["stdout"]


def test_with_a_hook_missing_the_program_runs_on():
    path = script(
        """
        import tensorflow as tf, whynan
        from tensorflow.python.ops import gradients_util
        del gradients_util._MaybeCompile
        with whynan.watch() as inner:
            print(float(tf.sqrt(-1.0)))
        print(inner.verdict, inner.to_dict()["unwatched"])
        """,
        prelude="",
    )
    value, verdict = watched(path, None)["stdout"].splitlines()
    assert value == "nan"
    assert verdict.startswith("unchecked") and "TensorFlow" in verdict and "_MaybeCompile" in verdict


def test_a_comparison_under_xla_that_is_read_only_now_and_then():
    path = program("""
        evidence = tf.Variable(tf.zeros(4))
        @tf.function(jit_compile=True)
        def observe():
            odds = tf.exp(evidence.assign_add([0.0, 0.1, 0.5, 0.2]))  # born
            return tf.math.divide_no_nan(odds, tf.reduce_sum(odds)) > 0.95
        for tick in range(600):
            selected = observe()
        print(selected.numpy())
    """)
    assert_blamed(watched(path), path, op="exp")


def test_new_tensors_do_not_take_the_past_of_freed_ones():
    path = program("""
        for _ in range(20):
            unread = tf.sqrt(-tf.ones(4)) > 0
            del unread
            print(tf.constant([False] * 4).numpy(), tf.size(tf.ones(0)).numpy())
    """)
    report = watched(path)
    assert report["verdict"] == "healthy", report


# Where the argmax stands in a compiled function, and how that is called.
PLACES = {
    "plain": ("pick(x)", "f"),
    "call": ("tf.function(pick)(x)", "f"),
    "cond": ("tf.cond(tf.size(x[x > 0]) > 0, lambda: pick(x), lambda: 0)", "f"),
    "loop": ("tf.while_loop(lambda i, _: i < 2, lambda i, _: (i + 1, pick(x)), (0, 0))[1]", "f"),
    "graph": ("pick(x)", "tf.function(lambda x: f(x) + 1)"),
}


@pytest.mark.parametrize("place", PLACES)
def test_late_harm_under_xla_on_inputs_like_the_earlier_ones(place):
    body, caller = PLACES[place]
    path = program(f"""
        def pick(x):
            return tf.argmax(tf.sqrt(x - 1), output_type=tf.int32)  # born
        f = tf.function(lambda x: {body}, jit_compile=True, autograph=False)
        call = {caller}
        for tick in range(400):
            call(tf.constant([3.0, 0.9 if tick == 390 else 1.1])).numpy()
    """)
    report = watched(path)
    assert_blamed(report, path, op="sqrt")
    assert not gaps(report)


def test_a_nan_that_decides_a_metric_of_a_training_step_under_xla():
    path = program("""
        def agreement(labels, outputs):
            return tf.cast(tf.argmax(tf.sqrt(labels), -1) == tf.argmax(outputs, -1), "float32")  # born
        model = keras.Sequential([keras.Input([2]), keras.layers.Dense(2)])
        model.compile("sgd", "mse", metrics=[agreement], jit_compile=True)
        labels = np.ones((12, 2), "f")
        labels[9, 0] = -1
        model.fit(np.ones((12, 2), "f"), labels, batch_size=2, shuffle=False, verbose=0)
    """)
    assert_blamed(watched(path), path, op="sqrt", step=5)  # as eagerly: metrics follow the update


@pytest.mark.parametrize("mask", ["0.0", "-np.inf"])
def test_a_hidden_nan_that_needs_a_draw_of_xla_is_not_healthy(mask):
    path = program(f"""
        @tf.function(jit_compile=True)
        def sample(keep):
            return tf.argmax(tf.sqrt(tf.random.uniform([2]) - 0.02) + tf.where(keep, 0.0, {mask}))
        for _ in range(400):
            sample(tf.constant([True, False])).numpy()
    """)
    assert watched(path)["verdict"] in ("fault", "unchecked")


def test_the_program_cannot_see_the_probes_of_xla(tmp_path):
    path = program("""
        module = tf.Module()
        module.f = tf.function(lambda x: (x * x, tf.argmax(x)), [tf.TensorSpec([None])], jit_compile=True)
        x = tf.constant([1.0, 2.0])
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = module.f(x)
        print(results, tape.gradient(results[0], x), module.f(x), module.f.get_concrete_function().outputs)
        tf.saved_model.save(module, "saved")
        print(tf.saved_model.load("saved").f(x))
        try:
            tf.function(lambda x: tf.argmax(x) +
                        tf.cast(tf.strings.length(tf.as_string(x)), tf.int64), jit_compile=True)(x)
        except tf.errors.InvalidArgumentError as error:
            print("_whynan_" in error.message)
    """)
    report = watched(path)
    assert b"whynan" not in (tmp_path / "saved/saved_model.pb").read_bytes().lower()
    assert report["verdict"] == "healthy" and not gaps(report), report
    assert report["stdout"] == watched(path, None)["stdout"]


def test_an_overflow_inside_a_fused_chain():
    path = program("""
        import hashlib
        x = tf.random.uniform([100_003], 0.1, 5)
        chain = tf.function(lambda x: tf.math.rsqrt(tf.exp(tf.tanh(tf.math.log(x)))))
        print(hashlib.md5(chain(x).numpy()).hexdigest())
        @tf.function
        def inverse_size(x):
            square = tf.square(x)  # born
            return tf.math.rsqrt(square)
        print(inverse_size(tf.constant([1e20, 2.0])).numpy())
    """)
    report = watched(path)
    assert_blamed(report, path, op="square")
    assert report["stdout"] == watched(path, None)["stdout"]


def test_a_thread_that_is_older_than_the_block():
    path = program("""
        import concurrent.futures, whynan
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(tf.ones, 1).result()
            with whynan.watch() as inner:
                pool.submit(lambda: tf.argmax(tf.sqrt([1.0, -1.0])).numpy()).result()
        print(inner.verdict)
    """)
    assert watched(path, None)["stdout"] == "fault\n"
