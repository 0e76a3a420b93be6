"""The op by which a program on the CPU calls into whynan to check its tensors."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from whynan import _core
from whynan._jax.internals import (
    ShapedArray,
    core,
    jax,
    meshes,
    mlir,
    partial_eval,
    physical_aval,
    quietly,
    sdy,
    shardings,
)
from whynan._patches import as_whynan

_TARGET = "whynan_check"


def _lower_check(context: Any, *operands: Any, program: Any) -> Any:
    module = context.module_context
    if tuple(module.platforms) != ("cpu",):
        _core.recorder.unwatched(
            f"JAX computations on {', '.join(module.platforms)}; make that the default backend", True
        )
        return []
    module.add_keepalive(program)
    if (devices := getattr(module.axis_context, "num_devices", 1)) > 1:
        # Gathered, the operands are the same on each device. XLA drops a side effect's own sharding.
        operands = tuple(map(_behind_barrier, operands))
        avals = [physical_aval(aval) for aval in context.avals_in]
        whole = context.replace(avals_in=[ShapedArray(aval.shape, aval.dtype) for aval in avals])
        with shardings._internal_use_concrete_mesh(meshes.empty_concrete_mesh):
            return mlir.lower_fun(functools.partial(_check_on_first, devices, program))(whole, *operands)
    return jax.ffi.ffi_lowering(_TARGET, has_side_effect=True)(
        context, *operands, program=np.int64(program.number)
    )


def _behind_barrier(operand: Any) -> Any:
    """Or XLA would infer from the gather that the program's results are to be whole on each device."""
    if not jax.config.jax_use_shardy_partitioner:
        return operand
    forward_only = mlir.ir.IntegerAttr.get(mlir.ir.IntegerType.get_signless(32), 1)
    return sdy.PropagationBarrierOp(operand, forward_only).result


def _check_on_first(devices: int, program: Any, *operands: Any) -> Any:
    def on_each(*wholes: Any) -> Any:
        is_first = jax.lax.axis_index(_TARGET) == 0
        return jax.lax.cond(is_first, lambda: check_p.bind(*wholes, program=program), lambda: [])

    mesh = jax.sharding.AbstractMesh((devices,), (_TARGET,))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(on_each, mesh=mesh, in_specs=jax.P(), out_specs=[], check_vma=False)(*operands)


# It has no effect that JAX knows of, since a function with one loses the fast dispatch.
check_p = core.Primitive(_TARGET)
check_p.multiple_results = True
check_p.def_abstract_eval(lambda *_, program: [])
partial_eval.dce_rules[check_p] = as_whynan(lambda *args: ([True] * len(args[-1].invars), args[-1]))
mlir.register_lowering(check_p, as_whynan(quietly()(_lower_check)))
jax.ffi.register_ffi_target(_TARGET, _core.xla_calls.handler, platform="cpu")
