"""Sees each update that Optax applies, and which of its optimizers has made it at what rate."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

from whynan import _core
from whynan._core import UpdateFamily
from whynan._jax import internals
from whynan._jax.internals import jax, thread
from whynan._jax.pending import Pending
from whynan._jax.step_marks import Rule, Update, is_real, key_of, mark
from whynan._jax.steps import JaxSteps
from whynan._patches import Patches, as_program, never_throw

# The names of the arguments that are an UpdateRule's decays, epsilon and weight decay.
_OPTIMIZERS = {
    "adam": (UpdateFamily.ADAPTIVE, ("b1", "b2", "eps", "")),
    "adamw": (UpdateFamily.ADAPTIVE, ("b1", "b2", "eps", "weight_decay")),
    "rmsprop": (UpdateFamily.ADAPTIVE, ("", "decay", "eps", "")),
    "sgd": (UpdateFamily.MOMENTUM, ("momentum", "", "", "")),
}


def _followed(function: Any, hook: Callable[..., None]) -> Any:
    """It shows each result to `hook`, with the arguments, and is pickled as `function`."""
    original, safe_hook = as_program(function), never_throw(hook)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        safe_hook(result, *args, **kwargs)
        return result

    return _core.in_place_of(function, call, (operator.getitem, ((function,), 0)), False)


class OptaxHooks:
    def __init__(self, steps: JaxSteps, pending: Pending) -> None:
        self._steps = steps
        self._pending = pending
        self._is_on = True  # an optimizer may outlive the watch
        # By an update's id. One that a later transformation has changed is another array, with no rule.
        self._made: dict[int, tuple[weakref.ref[Any], Rule, Any]] = {}

    def attach(self, patches: Patches) -> None:
        optax = sys.modules["optax"]
        patches.callback(self._made.clear)
        patches.callback(setattr, self, "_is_on", False)
        patches.callback(setattr, self._steps, "has_optax", False)
        self._steps.has_optax = True
        patches.replace(optax, "apply_updates", self._watched_apply)
        for name in _OPTIMIZERS:
            signature = inspect.signature(getattr(optax, name))
            patches.replace(optax, name, functools.partial(self._watched_factory, name, signature))

    def _watched_factory(self, name: str, signature: inspect.Signature, original: Any) -> Any:
        family, names = _OPTIMIZERS[name]

        def make(*args: Any, **kwargs: Any) -> Any:
            try:
                given = signature.bind(*args, **kwargs)
            except TypeError:
                given = None
            if given is None:
                return original(*args, **kwargs)
            given.apply_defaults()
            options = given.arguments
            rate = options.get("learning_rate")
            scheduled: list[Any] = []
            if inspect.isfunction(rate):
                options["learning_rate"] = _followed(rate, lambda value, *_, **__: scheduled.append(value))
            optimizer = original(*given.args, **given.kwargs)
            is_unbounded = name == "rmsprop" and (options["centered"] or options["momentum"] is not None)
            first, second, epsilon, decay = (_number(options.get(option)) for option in names)
            settings = first, second, epsilon, decay

            def note(result: Any, gradients: Any = None, *_: Any, **__: Any) -> None:
                now = scheduled.pop() if scheduled else rate
                if self._is_on and not is_unbounded:
                    self._note_made(result[0], gradients, Rule(family, now, settings))

            return optimizer._replace(update=_followed(optimizer.update, note))

        return make

    def _note_made(self, updates: Any, gradients: Any, rule: Rule) -> None:
        if not (is_real(rule.rate) and rule.rate.shape == ()):
            rule = rule._replace(rate=_number(rule.rate))
        if jax.config.jax_check_tracer_leaks:  # which would find those that are kept here
            return
        for update, gradient in zip(jax.tree.leaves(updates), jax.tree.leaves(gradients), strict=False):
            if is_real(update) and is_real(gradient):
                forget = functools.partial(self._made.pop, id(update))
                self._made[id(update)] = weakref.ref(update, forget), rule, gradient

    def _watched_apply(self, original: Any) -> Any:
        note = never_throw(self._note_update)

        def apply_updates(params: Any, updates: Any) -> Any:
            result = original(params, updates)
            note(params, updates, result)
            return result

        return apply_updates

    def _note_update(self, params: Any, updates: Any, result: Any) -> None:
        named = jax.tree_util.tree_flatten_with_path(params)[0]
        changes, moved = jax.tree.leaves(updates), jax.tree.leaves(result)
        made = [self._made.pop(id(change), (None, Rule(), None)) for change in changes]
        if thread.is_ours or not len(named) == len(changes) == len(moved):
            return
        kept = [
            at
            for at, (_, weight) in enumerate(named)
            if is_real(weight) and is_real(changes[at]) and weight.shape == changes[at].shape
        ]
        if not kept:
            return
        before = [named[at][1] for at in kept]
        values = [*before, *(moved[at] for at in kept), *(changes[at] for at in kept)]
        rules, gradients = [made[at][1] for at in kept], [made[at][2] for at in kept]
        if has_gradients := any(gradient is not None for gradient in gradients):
            # A weight that no known optimizer moves is mostly a frozen one, whose update is 0.
            values += [changes[at] if made[at][2] is None else made[at][2] for at in kept]
        rates = {id(rule.rate): rule.rate for rule in rules if is_real(rule.rate)}
        values += rates.values()
        key = key_of(before)
        update = Update(
            key,
            self._steps.site(key, "step"),
            [jax.tree_util.keystr(named[at][0], simple=True, separator="/") or "params" for at in kept],
            [rule._replace(rate=0.0) if id(rule.rate) in rates else rule for rule in rules],
            [list(rates).index(id(rule.rate)) if id(rule.rate) in rates else None for rule in rules],
            has_gradients,
        )
        if internals.is_staging():
            mark(update, values)
        elif not any(isinstance(value, jax.core.Tracer) for value in values):
            self._pending.in_turn(lambda: self._steps.eager_update(update, values))


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) else 0.0
