"""A NaN that decides a result inside shard_map or pmap, and shows in no output."""

import pytest
from harness import assert_blamed, gaps, script, watch

PRELUDE = """import jax, jax.numpy as jnp, numpy as np; from jax import P, lax
jax.config.update("jax_num_cpu_devices", 4)
"""
FUNCTIONS = {
    "shard_map": "sharded('Auto')",
    "over one axis of two": "sharded('Auto', axis_names={'a'})",
    "over explicit axes": "sharded('Explicit')",
    "pmap": "jax.pmap(pick, 'a')",
    "a loop in pmap": "jax.pmap(lambda rows: lax.map(pick, rows[None]), 'a')",
}


@pytest.mark.parametrize("mode", ["native", "reductions"])
@pytest.mark.parametrize("case", FUNCTIONS)
def test_a_late_call_is_blamed(case, mode):
    body = f"""
        def pick(x):
            return jnp.argmax(jnp.log(x - 5), -1)  # born

        def sharded(kind, **options):
            mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType[kind],) * 2)
            mapped = jax.jit(jax.shard_map(pick, mesh=mesh, in_specs=P("a"), out_specs=P("a"), **options))
            return lambda x: mapped(jax.device_put(x, jax.NamedSharding(mesh, P("a"))))

        function = {FUNCTIONS[case]}
        for last in [9] * 40 + [4]:
            picked = function(np.array([[6, 8, 7]] * 3 + [[7, 6, last]], np.float32))
            print(picked.tolist(), picked.sharding)
        """
    path = script(body, prelude=PRELUDE)
    report = watch(path, mode, framework="jax")
    assert_blamed(report, path, op="log", cause="log-of-negative")
    assert not gaps(report)
    assert report["stdout"] == watch(path, None, framework="jax")["stdout"]
