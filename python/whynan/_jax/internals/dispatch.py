"""Hooks on the calls of compiled programs, by which they get probes and their results are seen."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from whynan import _core
from whynan._jax.internals import (
    FOLDER,
    Params,
    api,
    core,
    jax,
    pjit,
    private,
    quietly,
    thread,
)
from whynan._patches import Patches, as_program, as_whynan, is_interruption

# Gets the results of a call, and its arguments.
After = Callable[[Any, Any], None]


class Probed(NamedTuple):
    params: Params
    # If the jaxpr now has a summary as its last output: takes the arguments and what makes the call,
    # and gives the program's own results.
    run: Callable[[Sequence[Any], Callable[[], list[Any]]], list[Any]] | None


def _is_from_compiler(error: Exception) -> bool:
    """If so, nothing has run or been donated yet."""
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(
        code.co_name in ("_resolve_and_lower", "compile") and code.co_filename.startswith(FOLDER)
        for code in codes
    )


def _or_unprobed(
    prepare: Callable[[], Any], probed: Callable[[Any], Any], unprobed: Callable[[], Any]
) -> Any:
    """`probed(prepare())`, unless the probes cannot be added or compiled."""
    prepared = None
    try:
        prepared = prepare()
        return probed(prepared)
    except Exception as error:
        if is_interruption(error) or not (prepared is None or _is_from_compiler(error)):
            raise
        problem = type(error).__name__
    result = unprobed()  # which raises if the error was the program's own
    _core.recorder.unwatched(f"a JAX function that could not be probed ({problem})", True)
    return result


def on_dispatch(patches: Patches, probe: Callable[[Params], Probed], after: After) -> None:
    """For the calls that JAX's C++ code hands to Python: the first of each function, and any with effects.

    A function with a summary is kept among those, since the C++ code would return the summary too.
    """
    with_summary: weakref.WeakSet[Any] = weakref.WeakSet()
    call_from_cpp = as_program(core.primitives.jit_p.impl)

    @functools.cache
    def allow_calls_by_python() -> None:
        """`jax.no_tracing` takes each for a new trace. It still refuses a real one, in another place."""
        patches.callback(setattr, pjit, "config", pjit.config)
        pjit.config = SimpleNamespace(**{**vars(pjit.config), "no_tracing": SimpleNamespace(value=False)})

    def make(original: Any) -> Any:
        def run(args: Sequence[Any], probed: Probed) -> Any:
            if probed.run is None:
                return original(*args, **probed.params)
            with_summary.add(probed.params["jaxpr"])
            allow_calls_by_python()
            # JAX explains a NaN in terms of the program's function only if it has made the call itself.
            if jax.config.jax_debug_nans or jax.config.jax_debug_infs:
                results = probed.run(args, lambda: original(*args, **probed.params)[0])
            else:
                results = probed.run(args, lambda: call_from_cpp(*args, **probed.params))
            return results, None, None, []  # no executable, for the C++ code to keep

        def call(*args: Any, **params: Any) -> Any:
            if thread.is_ours or params["jaxpr"] in with_summary:
                return original(*args, **params)
            outcome = _or_unprobed(
                lambda: probe(params), functools.partial(run, args), lambda: original(*args, **params)
            )
            after(outcome[0], args)
            return outcome

        return call

    _require_arguments(pjit._pjit_call_impl_python, "jaxpr", "donated_invars", "keep_unused")
    patches.replace(pjit, "_pjit_call_impl_python", make)


_with_probes: weakref.WeakSet[Any] = weakref.WeakSet()  # which they keep for a later watch
_NO_PROBES = (
    "calls of a JAX executable that was loaded, or lowered before the watch began or for named platforms; "
    "call the jitted function, or lower and compile it inside the watch"
)


def _with_params(traced: Any, params: Params) -> Any:
    changed, low = copy.copy(traced), copy.copy(traced.lojax)
    changed._lojax, low._params = low, params
    if hasattr(low, "_finalized"):  # since JAX 0.12, what it has derived from the parameters
        low._finalized = None
    return changed


def _with_probes_of(traced: Any, probed: Probed) -> Any:
    changed = _with_params(traced, probed.params)
    if probed.run is not None:
        if any(aval.is_high for aval in (*traced.jaxpr.in_avals, *traced.jaxpr.out_avals)):
            raise TypeError("an argument or a result is of a type that is no array")
        changed.lojax.out_tree = jax.tree.structure([0] * len(probed.params["jaxpr"].out_avals))
    return changed


def _without_summary(twin: Any, run: Any, out_tree: Any) -> Any:
    @as_whynan
    def call(*args: Any, **options: Any) -> Any:
        dispatch = functools.partial(as_program(twin), *args, **options)
        results = run(as_program(jax.tree.leaves)((args, options)), dispatch)
        return as_program(out_tree.unflatten)(results)

    return call


def keep_stages_plain(
    patches: Patches,
    probe: Callable[[Params], Probed],
    unmarked: Callable[[Any], Any],
    after: After,
) -> None:
    """What is compiled ahead of time is as it would be unwatched. Only its calls go to a probed twin."""
    twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def lower_both(original: Any) -> Any:
        def lower(traced: Any, *args: Any, **options: Any) -> Any:
            params = traced.lojax._params
            plain = _with_params(traced, {**params, "jaxpr": unmarked(params["jaxpr"])})
            if args or any(options.values()):  # it is for another platform, or for an export
                return original(plain, *args, **options)

            def lower_twin() -> tuple[Any, Any]:
                probed = probe(params)
                return original(_with_probes_of(traced, probed), **options), probed.run

            twin = _or_unprobed(lower_twin, lambda twin: twin, lambda: original(plain, **options) and None)
            with quietly():
                lowered = original(plain, **options)
            if twin is not None:
                twins[lowered._lowering] = twin
            return lowered

        return lower

    def compile_both(original: Any) -> Any:
        def compile(lowered: Any, *args: Any, **options: Any) -> Any:
            if lowered._lowering not in twins:
                return original(lowered, *args, **options)
            with quietly():
                plain = original(lowered, *args, **options)
            twin, run = twins[lowered._lowering]
            twin = original(twin, *args, **options)
            plain._call = twin if run is None else _without_summary(twin, run, plain.out_tree)
            _with_probes.update((plain, twin))
            return plain

        return compile

    def note_unprobed(original: Any) -> Any:
        def call(compiled: Any, /, *args: Any, **options: Any) -> Any:
            results = original(compiled, *args, **options)
            if compiled not in _with_probes:
                _core.recorder.unwatched(_NO_PROBES, True)
            after(results, (args, options))
            return results

        return call

    def shown_jaxpr(traced: Any) -> Any:
        is_for_lowering = sys._getframe(1).f_code.co_name == "lojax"
        return jaxpr.fget(traced) if is_for_lowering else unmarked(jaxpr.fget(traced))

    stages = jax.stages
    if "_lojax" not in stages.Traced.__slots__:
        raise AttributeError("Traced has no _lojax")
    if "_call" not in stages.Compiled.__call__.__code__.co_names:
        raise AttributeError("Compiled has no _call")
    patches.replace(stages.Traced, "lower", lower_both)
    patches.replace(stages.Lowered, "compile", compile_both)
    patches.replace(stages.Compiled, "__call__", note_unprobed)
    jaxpr = vars(stages.Traced)["jaxpr"]  # which make_jaxpr returns
    stages.Traced.jaxpr = property(as_whynan(shown_jaxpr))
    patches.callback(setattr, stages.Traced, "jaxpr", jaxpr)


def _require_arguments(function: Any, *names: str) -> None:
    if missing := set(names) - set(inspect.signature(function).parameters):
        raise TypeError(f"{function.__name__} takes no {missing.pop()}")


def wait_for(results: Any) -> list[Any] | None:
    """Their leaves, or None if the call has failed. The program meets that error when it reads a result."""
    try:
        leaves: list[Any] = jax.tree_util.tree_leaves(results)
        for leaf in leaves[:1]:
            # As the program, so that its timeouts can end the wait.
            as_program(getattr(leaf, "block_until_ready", bool))()
    except Exception as error:
        if is_interruption(error):
            raise
        return None
    return leaves


def once_ready(is_fine: Callable[[], bool], hook: After) -> After:
    """What waits for a call's results and gives them to `hook`, unless `is_fine`."""

    def after(results: Any, given: Any) -> None:
        # A replay needs the caller's lines, and must come before any call that reads these results.
        if not (is_fine() or thread.is_ours) and (leaves := wait_for(results)) is not None:
            hook(leaves, given)

    return after


def on_fast_call(patches: Patches, after: After) -> None:
    """`after` gets the results of each call that JAX's C++ code makes by itself."""
    state = api._post_hook_state
    after_fast_call = as_whynan(lambda function, args, kwargs, results: after(results, (args, kwargs)))

    @as_whynan
    def after_checked_call(function: Any, args: Any, kwargs: Any, results: Any) -> None:
        after(results, (args, kwargs))
        as_program(check_for_nans)(function, args, kwargs, results)

    class SharedState:
        """JAX has room for one hook, and jax_debug_nans takes it and gives it back."""

        @as_whynan
        def set_global(self, theirs: Any) -> None:
            state.set_global(after_checked_call if theirs else after_fast_call)

        @as_whynan
        def set_local(self, theirs: Any) -> None:
            state.set_local(after_checked_call if theirs else after_fast_call)

    def restore() -> None:
        api._post_hook_state = state
        state.set_global(check_for_nans if state.get_global() is after_checked_call else None)
        state.set_local(private("config", "config_ext").config_ext.unset)

    check_for_nans = api._nan_check_posthook
    api._post_hook_state = SharedState()
    api._post_hook_state.set_global(state.get_global())
    patches.callback(restore)
