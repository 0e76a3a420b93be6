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
