"""This folder has all the private parts of JAX that whynan uses. If one is missing, attaching raises."""

from __future__ import annotations

import contextlib
import importlib
import os
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from whynan import _core
from whynan._patches import Patches, as_whynan


def private(module: str, names: str) -> Any:
    """The module, once it is known to have these names."""
    found = importlib.import_module(f"jax._src.{module}")
    for name in names.split():
        getattr(found, name)
    return found


jax: Any = importlib.import_module("jax")
core: Any = importlib.import_module("jax.extend.core")
mlir: Any = importlib.import_module("jax.interpreters.mlir")
jax_core = private("core", "new_jaxpr_eqn closed_call_p trace_ctx physical_aval")
ad = private("interpreters.ad", "primitive_jvps standard_jvp standard_jvp2 custom_lin_p")
api = private("api", "value_and_grad _post_hook_state _nan_check_posthook")
_dispatch = private("dispatch", "")
pjit = private("pjit", "_pjit_call_impl_python _resolve_and_lower config")
_monitoring = private("monitoring", "record_event")
partial_eval = private(
    "interpreters.partial_eval", "dce_rules dce_jaxpr DynamicJaxprTrace trace_to_jaxpr_dynamic"
)
sources = private("source_info_util", "_source_info_context SourceInfo NameStack Transform reset_name_stack")
shardings = private("sharding_impls", "UNSPECIFIED _internal_use_concrete_mesh")
sdy = private("lib.mlir.dialects", "sdy").sdy
meshes = private("mesh", "empty_concrete_mesh")
Array = private("array", "ArrayImpl").ArrayImpl
UNSPECIFIED = shardings.UNSPECIFIED
ShapedArray = jax.core.ShapedArray
closed_call_p = jax_core.closed_call_p
physical_aval = jax_core.physical_aval

Params = dict[str, Any]  # of a call of a compiled program, which are those of a `jit` equation

FOLDER = os.path.dirname(jax.__file__) + os.sep
# Every scope that whynan adds to the name stack begins so.
OWN_SCOPE = "whynan."
# A scope of the name stack, followed by a primitive's name, for the ops of that primitive's derivative.
DERIVATIVE = "whynan.derivative."
# The same for a rule that also runs the primitive itself.
RULE = "whynan.rule."


class _Thread(threading.local):
    is_ours = False
    is_quiet = False


thread = _Thread()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """What is traced or compiled here is not logged, counted or forbidden."""
    was_quiet, thread.is_quiet = thread.is_quiet, True
    try:
        with jax.log_compiles(False), jax.explain_cache_misses(False), jax.no_tracing(False):
            yield
    finally:
        thread.is_quiet = was_quiet


def hide_quiet_events(patches: Patches) -> None:
    """From the listeners of jax.monitoring, by which a program may count its compilations."""

    def make(original: Any) -> Any:
        return lambda *args, **kwargs: None if thread.is_quiet else original(*args, **kwargs)

    for name in "record_event", "record_event_duration_secs", "record_event_time_span", "record_scalar":
        patches.replace(_monitoring, name, make)
        if name in vars(_dispatch):
            patches.replace(_dispatch, name, make)


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    """What runs here is not watched, and is no part of any trace or setting of the program's."""
    was_ours, thread.is_ours = thread.is_ours, True
    try:
        with (
            jax.core.eval_context(),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
            quietly(),
        ):
            yield
    finally:
        thread.is_ours = was_ours


def is_staging() -> bool:
    """Whether ops are now written to a jaxpr, rather than run."""
    trace = jax_core.trace_ctx.trace
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def concrete(value: Any) -> Any:
    """What the tracers of an eager grad, jvp or vmap stand for."""
    while isinstance(value, jax.core.Tracer):
        value = getattr(value, "primal", None) if hasattr(value, "primal") else getattr(value, "val", None)
    return value


def current_source() -> Any:
    """It has a traceback only while an op is redone for another line, as in a backward pass."""
    return sources._source_info_context.context


def scopes_of(source: Any) -> tuple[str, ...]:
    """Outermost first. A transformation is written as `jvp()`."""
    return tuple(
        f"{scope.name}()" if isinstance(scope, sources.Transform) else scope.name
        for scope in source.name_stack.stack
    )


def without_own_scopes(source: Any) -> Any:
    kept = (scope for scope in source.name_stack.stack if not scope.name.startswith(OWN_SCOPE))
    return sources.SourceInfo(source.traceback, sources.NameStack(tuple(kept)))


def frames_of(source: Any) -> Iterator[tuple[CodeType, int]]:
    """Innermost first, as far as the function being traced: a cached jaxpr has other callers later."""
    frames = source.traceback
    for code, offset in zip(*frames.raw_frames(), strict=True) if frames else ():
        if code.co_name.startswith("trace_to_jaxpr") and code.co_filename.startswith(FOLDER):
            return
        yield code, frames.code_addr2line(code, offset)


def needed_inputs(jaxpr: Any) -> list[bool]:
    whole = jaxpr.replace(constvars=[], invars=jaxpr.constvars + jaxpr.invars)
    return list(partial_eval.dce_jaxpr(whole, [True] * len(jaxpr.outvars))[1])[len(jaxpr.constvars) :]


def equation(primitive: Any, operands: list[Any], results: list[Any], **params: Any) -> Any:
    return jax_core.new_jaxpr_eqn(operands, results, primitive, params, set())


def scan_counts(scan: Any) -> tuple[int, int]:
    """How many of its operands are constants, and how many after those are carried."""
    if "ft_in" not in scan.params:  # before JAX 0.11
        return scan.params["num_consts"], scan.params["num_carry"]
    consts, carry, _ = scan.params["ft_in"].unpack()
    return len(consts), len(carry)


def with_one_more_carried(scan: Any) -> Params:
    """The parameters of a scan whose first carried value is new."""
    consts, carried = scan_counts(scan)
    if (linear := scan.params.get("linear")) is not None:  # before JAX 0.10
        return {
            **scan.params,
            "num_carry": carried + 1,
            "linear": (*linear[:consts], False, *linear[consts:]),
        }
    if "ft_in" not in scan.params:
        return {**scan.params, "num_carry": carried + 1}
    trees = private("flattree", "pack nones")
    inputs = consts, carried + 1, len(scan.invars) - consts - carried
    outputs = carried + 1, len(scan.outvars) - carried
    ft_in, ft_out = (trees.pack(tuple(map(trees.nones, counts))) for counts in (inputs, outputs))
    return {**scan.params, "ft_in": ft_in, "ft_out": ft_out}


def define_primitive(name: str, function: Callable[..., Any], type_of: Callable[..., Any]) -> Any:
    primitive = core.Primitive(name)
    primitive.def_impl(function)
    primitive.def_abstract_eval(as_whynan(type_of))
    lower = mlir.lower_fun(function, multiple_results=False)

    def lower_anywhere(context: Any, *operands: Any, **params: Any) -> Any:
        if any(aval.sharding.mesh.manual_axes for aval in context.avals_in):
            # Inside shard_map, a type says along which axes it varies, and those of our own values do not.
            context = context.replace(avals_in=[ShapedArray(a.shape, a.dtype) for a in context.avals_in])
        return lower(context, *operands, **params)

    mlir.register_lowering(primitive, as_whynan(quietly()(lower_anywhere)))
    return primitive


# Or JAX's error messages would take a hook's frame for the user's line.
sources.register_exclusion(os.path.dirname(_core.__file__) + os.sep)
