"""JAX programs get their labels, which a model wrote, and run as they would unwatched."""

import pytest
from harness import assert_as_labelled, assert_blamed, gaps, labels, run, script, watch

PRELUDE = "import jax, jax.numpy as jnp, numpy as np; from jax import lax\n"


def watched(body, **options):
    path = script(body, prelude=PRELUDE)
    return watch(path, framework="jax", **options), path


@pytest.mark.parametrize(("path", "label"), labels("zoo", "jax") + labels("programs/jax", "jax"))
def test_programs(path, label):
    report = watch(path, framework="jax")
    assert_as_labelled(report, path, label)
    assert not gaps(report)
    if path.name == "jax_transformer_left_padding.py":
        assert report["findings"][0]["name"] == "Transformer/attention_0"


def test_the_command_names_the_iteration():
    path = script(
        """
        def advance(x, _):
            return x - 1, jnp.sqrt(x)  # born
        print(jax.jit(lambda x: lax.scan(advance, x, length=6)[1])(2.5))
        """,
        prelude=PRELUDE,
    )
    outcome = run(path)
    assert_blamed(outcome.report, path, op="sqrt", phase="forward", iteration=[3])
    assert outcome.status == 1
    assert "loop iteration 3" in outcome.stderr


def test_a_missing_hook_leaves_the_program_running_and_unchecked():
    path = script(
        """
        import sys

        class Unsupported:
            '''Takes a private name away as JAX's import ends.'''

            def find_spec(self, name, path=None, target=None):
                if name == "whynan._jax":
                    del sys.modules["jax._src.api"]._post_hook_state

        sys.meta_path.insert(0, Unsupported())
        import jax
        print(jax.numpy.log(-1.0))
        """,
        prelude="",
    )
    outcome = run(path)
    assert (outcome.status, outcome.stdout, outcome.report["verdict"]) == (2, "nan\n", "unchecked")
    assert "_post_hook_state" in outcome.stderr


def test_a_watch_sees_what_was_compiled_before_it_and_leaves_nothing_behind():
    report, _ = watched(
        """
        import whynan
        from jax._src import pjit
        from jax.interpreters import ad

        def hooks():
            return jnp.asarray, pjit._pjit_call_impl_python, dict(ad.primitive_jvps), type(x)._value

        log, x = jax.jit(lambda x: jnp.log(x)), jnp.float32(-1)
        log(x), log(x)
        before = hooks()
        for _ in range(2):
            with whynan.watch() as run:
                float(log(x))
            print(run.verdict, run.findings[0].op)
        print(hooks() == before, "whynan_check" in log.lower(x).as_text(), log(x))
        """,
        mode=None,
    )
    assert report["stdout"] == "fault log\nfault log\nTrue False nan\n"


def test_a_replay_runs_no_effect_again():
    report, path = watched(
        """
        calls = []

        @jax.jit
        def step(x):
            y = jnp.log(x)  # born
            jax.debug.callback(calls.append, y)
            return jax.pure_callback(lambda x: calls.append(x) or x, x, x)

        step(jnp.float32(-1)).block_until_ready()
        jax.effects_barrier()
        print(len(calls))
        """
    )
    assert_blamed(report, path, op="log")
    assert report["stdout"] == "2\n"
    assert any("pure_callback" in gap for gap in gaps(report))


def test_compiled_ahead_of_time_is_watched_and_an_export_is_not():
    report, path = watched(
        """
        root = jax.jit(lambda x: jnp.sqrt(x))  # born
        print("whynan_check" in jax.export.export(root)(1.0).mlir_module())
        compiled = root.lower(1.0).compile()
        print(compiled(1.0), compiled(4.0), compiled(-1.0))
        """
    )
    assert_blamed(report, path, op="sqrt")
    assert report["stdout"] == "False\n1.0 2.0 nan\n"


def test_a_step_that_is_compiled_ahead_of_time_counts_its_gradients():
    report, path = watched(
        """
        def update(w, x):
            return w - 0.01 * jax.grad(lambda w: jnp.log(jnp.einsum("i,i", w, x)))(w)  # born

        w = jnp.ones(2)
        compiled = jax.jit(update, donate_argnums=0).lower(w, w).compile()
        for step in range(4):
            w = compiled(w, np.float32([1, 1 if step != 2 else -9]))
        """
    )
    assert_blamed(report, path, op="log", step=2)


def test_a_cached_function_is_blamed_on_its_present_caller():
    report, path = watched(
        """
        def safe(x):
            return jnp.linalg.norm(x + 1)

        def unsafe(x):
            return jnp.linalg.norm(x * 1)  # born

        jax.grad(safe)(jnp.zeros(2))
        print(jax.grad(unsafe)(jnp.zeros(2)))
        """
    )
    assert_blamed(report, path, op="sqrt", phase="backward")


def test_an_eager_update_is_the_optimizer():
    report, path = watched(
        """
        w, x = jnp.ones(2), jnp.array([1.0, 0.0])
        for _ in range(2):
            g = jax.grad(lambda w: (w * x).sum())(w)
            w = w - 0.1 * g / jnp.abs(g)  # born
        """
    )
    assert_blamed(report, path, op="div", phase="optimizer", step=0)


def test_a_long_training_loop_in_scan_counts_its_steps():
    report, path = watched(
        """
        def update(w, x):
            return w - 0.01 * jax.grad(lambda w: jnp.log(w * x) ** 2)(w), None  # born

        lax.scan(update, 2.0, jnp.asarray(np.where(np.arange(3000) == 2900, -1.0, 1.0)))
        """
    )
    assert_blamed(report, path, op="log", phase="forward", step=2900, iteration=[2900])


def test_gradients_that_the_program_cleans_do_no_harm():
    report, _ = watched(
        """
        w = jnp.array([0.0, 1.0])
        for _ in range(3):
            g = jax.grad(lambda w: jnp.sqrt(w * w).sum())(w)
            w = w - 0.1 * jnp.where(jnp.isnan(g), 0, g)
        print(w)
        """
    )
    assert report["verdict"] == "healthy"


def test_a_hand_written_loss_scale_pardons_overflow():
    report, _ = watched(
        """
        w, scale = jnp.ones(2), 2.0**16
        for _ in range(5):
            g = jax.grad(lambda w: scale * (w.astype(jnp.float16) * 3).astype(float).sum())(w)
            w, scale = (w - 0.1 * g / scale, scale) if jnp.isfinite(g).all() else (w, scale / 2)
        print(scale)
        """
    )
    assert (report["verdict"], report["stdout"]) == ("healthy", "16384.0\n")


def test_a_median_passes_on_the_blame():
    report, path = watched(
        """
        logs = jnp.log(np.array([1.0, -1.0, 2.0]))  # born
        print(jnp.median(logs))
        """
    )
    assert_blamed(report, path, op="log")


def test_several_devices():
    body = """
        jax.config.update("jax_num_cpu_devices", 2)

        def update(w, x):
            gradient = jax.grad(lambda w: jnp.sqrt(x @ w).mean())(w)  # born
            return w - 0.1 * lax.pmean(gradient, "devices")

        update, w = jax.pmap(update, "devices"), np.ones((2, 3), np.float32)
        for step in range(4):
            x = np.ones((2, 4, 3), np.float32)
            x[1, 2] = -1 if step == 2 else 1
            w = update(w, x)
            print(w)
        with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
            y = jnp.exp(jax.device_put(np.arange(4.0), jax.P("rows")))
            print(y, y.sharding)
        """
    report, path = watched(body)
    assert_blamed(report, path, op="sqrt", phase="forward", step=2)
    assert report["stdout"] == watched(body, mode=None)[0]["stdout"]
    assert not gaps(report)


def test_keras_on_jax():
    report, path = watched(
        """
        import os, sys
        os.environ["KERAS_BACKEND"] = "jax"
        sys.modules["tensorflow"] = None  # which takes long to import
        import keras

        def loss(y, predicted):
            return keras.ops.sqrt(y * predicted * predicted)  # born

        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile("sgd", loss)
        targets = (np.arange(32) != 20)[:, None] * 1.0
        model.fit(np.ones((32, 3)), targets, batch_size=8, shuffle=False, verbose=0)
        """
    )
    assert_blamed(report, path, op="sqrt", phase="backward", step=2)


def test_a_nan_that_picks_a_branch_is_judged_as_in_an_if():
    report, _ = watched(
        """
        import whynan

        def score(x):
            return jnp.tanh(jnp.log(x) @ jnp.ones((3, 3))).sum()

        def pick(flag, x):
            return lax.cond(flag, lambda v: v * 2, lambda v: v - 1, x)

        def carried(x):
            def advance(state, _):
                return (score(x) > 0, pick(*state)), None
            return lax.scan(advance, (True, x), length=2)[0][1]

        def guarded(x):
            s = score(x)
            return pick(jnp.isfinite(s) & (s > 0), x)

        for function in (
            lambda x: x * 2 if score(x) > 0 else x - 1,
            lambda x: pick(score(x) > 0, x),
            jax.jit(lambda x: pick(score(x) > 0, x)),
            jax.jit(lambda x: jax.jit(pick)(score(x) > 0, x)),
            jax.jit(lambda x: lax.switch((score(x) > 0).astype(int), [jnp.sin, jnp.cos, jnp.tan], x)),
            jax.jit(carried),
            jax.jit(lambda x: pick(jnp.log(x).sum() > 0, x)),
            jax.jit(guarded),
        ):
            with whynan.watch() as run:
                function(jnp.array([1.0, -1, 2])).tolist()
            print(run.verdict, *(finding.op for finding in run.findings))
        """,
        mode=None,
    )
    assert report["stdout"].splitlines() == ["warning log"] * 6 + ["healthy"] * 2


def test_an_executable_from_before_the_watch_is_unchecked_once_it_is_called():
    report, _ = watched(
        """
        import whynan

        x = jnp.array([1.0, -1])
        lowered = jax.jit(lambda x: jnp.sqrt(x).argmax()).lower(x)
        older = lowered.compile()
        with whynan.watch():
            probed = jax.jit(lambda x: jnp.log(x).argmax()).lower(x).compile()
        for function in jnp.sin, older, lambda x: lowered.compile()(x), probed:
            with whynan.watch() as run:
                function(x + 0).tolist()
            print(run.verdict)
        """,
        mode=None,
    )
    assert report["stdout"].split() == ["healthy", "unchecked", "unchecked", "fault"]


def test_a_buffer_that_goes_bad_in_the_last_call_cannot_leave_unseen():
    report, _ = watched(
        """
        import pickle, whynan, flax.serialization, safetensors.flax

        def loss(w, variance, x):
            return (w * jnp.tanh(x)).sum(), 0.9 * variance + 0.1 * x * x

        for leave in (
            lambda variance: (jnp.ones(2) * lax.rsqrt(variance)).tolist(),
            lambda variance: variance.item(1),
            pickle.dumps,
            np.asarray,
            np.from_dlpack,
            jax.device_get,
            lambda variance: jnp.save("variance.npy", variance),
            lambda variance: flax.serialization.to_bytes({"variance": variance}),
            lambda variance: safetensors.flax.save({"variance": variance}),
        ):
            with whynan.watch() as run:
                step = jax.jit(jax.grad(loss, has_aux=True))
                leave(step(jnp.ones(2), jnp.ones(2), jnp.array([1, 1e20]))[1])
            print(run.verdict)
        """,
        mode=None,
    )
    assert report["stdout"].split() == ["fault"] * 9


def test_a_kernel_in_which_harm_can_hide_is_unchecked():
    report, _ = watched(
        """
        import whynan
        from jax.experimental import pallas

        x = jnp.array([1.0, -1, 4])
        for compute in lambda x: 2 * x, lambda x: jnp.sqrt(x).argmax()[None], lambda x: jnp.sqrt(x) > 1:
            def kernel(given, result):
                result[...] = compute(given[...])
            with whynan.watch() as run:
                pallas.pallas_call(kernel, jax.eval_shape(compute, x), interpret=True)(x).tolist()
            print(run.verdict)
        """,
        mode=None,
    )
    assert report["stdout"].split() == ["healthy", "unchecked", "unchecked"]
