"""The shadow follows rounding through JAX's calls, names the line that loses digits, and changes nothing."""

import json
from pathlib import Path

import pytest
from harness import TESTS, assert_blamed, gaps, script, watch

CASES = TESTS / "jax_rounding_cases.py"
PRELUDE = "import jax, jax.numpy as jnp, numpy as np, whynan; from jax import lax\n"


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """For each way to run the cases, their reports by name."""
    found = {}
    for way in "native", "reductions", "unwatched":
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path_factory.mktemp(way))
            Path(way).touch()
            found[way] = json.loads(watch(CASES, None, framework="jax")["stdout"])
    return found


@pytest.mark.parametrize("way", ["native", "reductions"])
@pytest.mark.parametrize(
    ("case", "function", "fields"),
    [
        ("eager_total", "eager_total", {"op": "add"}),
        ("donated_total_with_static_arguments", "gather", {"op": "add"}),
        ("cancellation", "variance", {"phase": "forward"}),
        ("in_scan", "advance", {"op": "add"}),
        ("in_branch_of_while", "<lambda>", {"op": "add"}),
        ("rotary_angle", "__call__", {"name": "Encoder/rotary"}),
        ("backward_under_jit", "slope_by_difference", {"phase": "backward"}),
        ("backward_eagerly", "slope_by_difference", {"phase": "backward"}),
        ("lost_updates", "step", {"op": "sub"}),
        ("without_jit", "without_jit", {"op": "exp"}),
    ],
)
def test_the_line_is_named(reports, way, case, function, fields):
    report = reports[way][case]
    assert report["verdict"] in ("fault", "warning"), report
    finding = assert_blamed(report, CASES, report["verdict"], **fields)
    assert finding["error"]["after"] < finding["error"]["before"] / 4
    assert finding["stack"][0]["function"] == function
    assert not gaps(report)


@pytest.mark.parametrize("way", ["native", "reductions"])
@pytest.mark.parametrize(
    ("case", "least_ops"),
    [("healthy_mixed_training", 500), ("healthy_factors", 50), ("healthy_callbacks", 0)],
)
def test_ordinary_rounding_is_no_finding(reports, way, case, least_ops):
    report = reports[way][case]
    assert (report["verdict"], report["findings"], gaps(report)) == ("healthy", [], {})
    assert report["shadowed_ops"] >= least_ops


def test_the_results_have_the_same_bits(reports):
    native, reductions, unwatched = ({case: r["bits"] for case, r in way.items()} for way in reports.values())
    assert native == reductions == unwatched


def test_the_default_level_rests_and_skips_what_is_large():
    path = script(
        """
        x = jnp.ones(3)

        def shadowed_ops(run, function, calls):
            before = run.to_dict()["shadowed_ops"] or 0
            for _ in range(calls):
                np.asarray(function(x))
            return (run.to_dict()["shadowed_ops"] or 0) - before

        small, large = jax.jit(lambda x: x / 3), jax.jit(lambda x: (x[:, None] / jnp.ones(3_000_000)).max(1))
        with whynan.watch() as run:
            print(shadowed_ops(run, large, 1), 1000 < shadowed_ops(run, small, 2000) < 2000)
            print(shadowed_ops(run, small, 100))
            whynan._core.xla_samples.rest(20)  # what is left of it, and each call counts 2
            print(shadowed_ops(run, small, 100))
        with whynan.watch(level="shadow") as run:
            print(shadowed_ops(run, large, 1) > 0, shadowed_ops(run, small, 2000))
        with whynan.watch(level="sentinel") as run:
            print(shadowed_ops(run, small, 1))
        """,
        prelude=PRELUDE,
    )
    assert watch(path, None, framework="jax")["stdout"] == "0 True\n0\n90\nTrue 2000\n0\n"


def test_a_running_total_does_not_keep_every_batch():
    path = script(
        """
        import tracemalloc

        gather, total = jax.jit(lambda total, x: total + x.sum()), jnp.zeros(())
        batch = np.ones(2_000_000, np.float32)
        tracemalloc.start()
        for _ in range(20):
            total = gather(total, batch)
        print(tracemalloc.get_traced_memory()[1] >> 20)
        """,
        prelude=PRELUDE,
    )
    assert 16 < int(watch(path, framework="jax")["stdout"]) < 64


def test_each_numpy_form_agrees_with_xla():
    path = script(
        """
        from whynan._jax import numpy_forms

        UNARY = "abs ceil cos exp exp2 expm1 floor is_finite log log1p logistic neg rsqrt sign sin sqrt"
        BINARY = "add sub mul div rem max min eq ne lt le gt ge"

        def everything(x, y, n, flags):
            starts = [n[0, 0, 0]] * 3
            return (
                [getattr(lax, name)(x) for name in [*UNARY.split(), "square", "tan", "tanh"]],
                [getattr(lax, name)(*pair) for name in BINARY.split() for pair in [(x, y), (n - 5, n)]],
                lax.pow(x, y), x**-2, lax.clamp(1.0, x, y), x.astype(int), n.astype(jnp.bfloat16),
                ~flags & flags | flags, lax.select(flags, x, y), lax.select_n(n % 3, x, y, x),
                x.argmax(1), x.argmin(2), x.sum((0, 2)), x.max(1), x.min(0), flags.all(0), flags.any(1),
                lax.cumsum(x, 1, reverse=True), lax.cumsum(n, 2), lax.rev(x, (0, 2)), lax.split(x, (1, 3), 2),
                lax.dot_general(x, y, (((2,), (2,)), ((1,), (1,)))),
                lax.dot_general(x, y, (((2, 0), (2, 0)), ((), ()))),
                lax.pad(x, 7.0, [(1, 2, 1), (-1, 1, 2), (0, -2, 0)]),
                lax.broadcasted_iota(x.dtype, (2, 3), 1),
                lax.dynamic_slice(x, starts, (1, 2, 2)), lax.dynamic_update_slice(x, y[:1, :2], starts),
                x.transpose(2, 0, 1).reshape(-1), jnp.concatenate([x, y], 1), jnp.stack([x, y], 1), x[0, ::2],
                x[:, n[0] % 3], x[n[0, 0] % 2, :, n[1, 0] % 4], jnp.take_along_axis(x, n % 4, 2),
                x.at[n[0]].get(mode="fill", fill_value=9), x.at[:, n[0]].get(mode="clip"),
                x.at[:, n[0, :, 0]].add(y), x.at[n[0, :2, 0]].add(y, mode="clip"), x.at[1, 1:].add(y[0, 1:]),
                jax.grad(lambda x: (jnp.take_along_axis(x, n % 4, 2) * y).sum())(x),
                jax.vmap(lambda x, at: lax.dynamic_slice(x, [at, at], (2, 2)))(x, n[:, 0, 0]),
                jax.grad(lambda x: (x * x).sum())(x),
            )

        random = np.random.default_rng(0)
        x, y = random.uniform(0.5, 1.4, (2, 2, 3, 4)).astype(np.float32)
        given = x, y, random.integers(1, 9, x.shape, np.int32), x > 1
        closed = jax.make_jaxpr(everything)(*given)
        eqns = [eqn for eqn in closed.eqns if numpy_forms.has_numpy_form(eqn)]
        atoms = [atom for eqn in eqns for atom in (*eqn.invars, *eqn.outvars)]
        names = closed.jaxpr.debug_info._replace(result_paths=None)
        jaxpr = closed.jaxpr.replace(outvars=atoms, debug_info=names)
        values = map(np.asarray, jax.jit(lambda *a: jax.core.eval_jaxpr(jaxpr, closed.consts, *a))(*given))
        for eqn in eqns:
            for ours in numpy_forms.in_numpy(eqn, [next(values) for _ in eqn.invars]):
                theirs = next(values)
                ours = np.asarray(ours).astype(theirs.dtype)
                assert ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-5, 1e-6), eqn
        print(*sorted(set(numpy_forms._FORMS) - {eqn.primitive.name for eqn in eqns} - {"stack"}))
        """,
        prelude=PRELUDE,
    )
    assert watch(path, None, framework="jax")["stdout"] == "\n"
