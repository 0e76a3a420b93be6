"""Sees each gradient that a tape gives for variables, and each update by a Keras optimizer."""

from __future__ import annotations

import itertools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from whynan import _core
from whynan._core import UpdateFamily
from whynan._core import tensorflow as native
from whynan._patches import Patches, never_throw
from whynan._steps import Settings, Weight, picks_of
from whynan._tensorflow import private
from whynan._tensorflow.cut_off import Offered, variables_under
from whynan._tensorflow.steps import Backward, Gradients, Plan, TensorFlowSteps, Update, plan_of


class _Thread(threading.local):
    is_applying = False
    update: Update | None = None
    graph: Any = None  # in which that is made, if any
    scaled: tuple[Any, Any] | None = None  # a loss, and its product with the scale


def _current_graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def _handles_of(variables: Sequence[Any]) -> list[Any] | None:
    """None unless all are plain variables of floats."""
    if tf.distribute.has_strategy():
        return None
    handles = [getattr(variable, "handle", None) for variable in variables]
    is_plain = all(isinstance(handle, private.EagerTensor) for handle in handles) and all(
        tf.as_dtype(one.dtype).is_floating and None not in tuple(one.shape) and math.prod(one.shape)
        for one in variables
    )
    return handles if handles and is_plain else None


def _with_gradients(variables: Sequence[Any], gradients: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    pairs = [pair for pair in zip(variables, gradients, strict=False) if pair[1] is not None]
    return [variable for variable, _ in pairs], [gradient for _, gradient in pairs]


class KerasHooks:
    def __init__(self, steps: TensorFlowSteps) -> None:
        self._steps = steps
        self._thread = _Thread()
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._count = itertools.count()

    def attach(self, patches: Patches) -> None:
        keras = sys.modules["keras"]
        if keras.backend.backend() != "tensorflow" or not hasattr(keras.optimizers.Optimizer, "apply"):
            return
        self._optimizers = keras.optimizers
        patches.replace(*private.TAPE_GRADIENT, self._watched_gradient)
        patches.precede(*private.ASSIGN, self._note_assignment)
        for kind in keras.optimizers.LossScaleOptimizer, keras.optimizers.Optimizer:
            patches.replace(kind, "apply", self._watched_apply)
            patches.replace(kind, "scale_loss", self._watched_scaling)
        if hasattr(keras.optimizers.Optimizer, private.KERAS_UPDATE):
            patches.precede(keras.optimizers.Optimizer, private.KERAS_UPDATE, self._note_inputs)

    def _note_assignment(self, resource: Any, *_: Any, **__: Any) -> None:
        if not self._thread.is_applying and isinstance(resource, private.EagerTensor):
            self._steps.note_assignment(resource)

    def _watched_scaling(self, original: Any) -> Any:
        def scale_loss(optimizer: Any, loss: Any) -> Any:
            scaled = original(optimizer, loss)
            self._thread.scaled = None if scaled is loss else (loss, scaled)
            return scaled

        return scale_loss

    def _watched_gradient(self, original: Any) -> Any:
        note = never_throw(self._note_gradient)

        def gradient(tape: Any, targets: Any, sources: Any, *args: Any, **options: Any) -> Any:
            gradients = original(tape, targets, sources, *args, **options)
            if native.count_backward_passes(0) == 0 and options.get("output_gradients") is None:
                note(targets, options.get("sources_raw") or (), gradients)
            return gradients

        return gradient

    def _note_gradient(self, targets: Sequence[Any], sources: Sequence[Any], given: Sequence[Any]) -> None:
        variables, gradients = _with_gradients(sources, given)
        if (
            len(targets) != 1
            or targets[0].shape.num_elements() != 1
            or not (handles := _handles_of(variables))
        ):
            return
        pair, self._thread.scaled = self._thread.scaled, None
        loss = pair[0] if pair and pair[1] is targets[0] and isinstance(pair[0], tf.Tensor) else targets[0]
        site = _core.site_for(native.stack_here(), "backward")
        self._add(Backward(_key_of(handles), site, loss, targets[0], Gradients.of(variables, gradients)))()

    def _add(self, event: Backward | Update) -> Callable[[], None]:
        """Returns what is to be called once it has run."""
        if (graph := _current_graph()) is None:
            return self._steps.run_eagerly(event)
        return lambda: private.notes_on(graph).setdefault(Plan, Plan()).events.append(event)

    def _watched_apply(self, original: Any) -> Any:
        begin, thread = never_throw(self._begin_update), self._thread

        def apply(optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
            if thread.is_applying:
                return original(optimizer, grads, trainable_variables)
            afterwards: list[Callable[[], None]] = []
            begin(optimizer, grads, trainable_variables, afterwards)
            thread.is_applying = True
            try:
                result = original(optimizer, grads, trainable_variables)
            finally:
                thread.is_applying, thread.update, thread.graph = False, None, None
            for work in afterwards:
                never_throw(work)()
            return result

        return apply

    def _begin_update(self, outer: Any, grads: Any, given: Any, afterwards: list[Callable[[], None]]) -> None:
        given = private.variables_of(outer) if given is None else given
        # To go through an iterator would use it up.
        if not isinstance(given, list | tuple) or not isinstance(grads, list | tuple):
            return
        variables, _ = _with_gradients(given, grads)
        if not (handles := _handles_of(variables)):
            return
        optimizer = getattr(outer, "inner_optimizer", outer)
        types = [tf.as_dtype(variable.dtype) for variable in variables]
        weights = [
            Weight(
                _name_of(variable),
                _core.dtype_named(dtype.name),
                math.prod(variable.shape),
                picks_of(math.prod(variable.shape), len(variables))[0],
            )
            for variable, dtype in zip(variables, types, strict=True)
        ]
        family, settings = self._rule_of(optimizer)
        gathers = bool(optimizer.gradient_accumulation_steps)
        clips = optimizer.clipnorm or optimizer.clipvalue or optimizer.global_clipnorm
        # These move a weight by more than the rule says, or by a gradient that is out of sight.
        is_changed = (
            gathers
            or (clips and optimizer is not outer)
            or optimizer.ema_overwrite_frequency
            or any(getattr(variable, "constraint", None) for variable in variables)
        )
        if outer not in self._numbers:
            self._numbers[outer] = next(self._count)
        update = Update(
            _key_of(handles),
            _core.site_for(native.stack_here(), "step"),
            self._numbers[outer],
            [(handle, dtype.as_datatype_enum) for handle, dtype in zip(handles, types, strict=True)],
            weights,
            UpdateFamily.OTHER if is_changed else family,
            settings,
            family is not UpdateFamily.OTHER,
            gathers,
        )
        self._thread.update, self._thread.graph = update, _current_graph()
        if len(variables) < len(given) and self._thread.graph is not None:
            update.offered = _offered(self._thread.graph, update.key, given, grads)
        afterwards.append(self._add(update))

    def _rule_of(self, optimizer: Any) -> tuple[UpdateFamily, Settings]:
        """A subclass may step in any way."""
        kind, kinds = type(optimizer), self._optimizers
        family, names = UpdateFamily.OTHER, ("", "", "")
        if kind in (kinds.Adam, kinds.AdamW):
            family, names = UpdateFamily.ADAPTIVE, ("beta_1", "beta_2", "epsilon")
        elif kind is kinds.RMSprop and not (optimizer.momentum or optimizer.centered):
            family, names = UpdateFamily.ADAPTIVE, ("", "rho", "epsilon")
        elif kind is kinds.SGD:
            family, names = UpdateFamily.MOMENTUM, ("momentum", "", "")
        given = (getattr(optimizer, name, 0) for name in (*names, "weight_decay"))
        settings = [float(value) if isinstance(value, int | float) else 0 for value in given]
        if kind is kinds.RMSprop:  # which adds it under the root
            settings[2] = math.sqrt(settings[2])
        return family, (settings[0], settings[1], settings[2], settings[3])

    def _note_inputs(self, _: Any, grads: Any, variables: Any, rate: Any) -> None:
        """A tensor of a branch, as under a loss scaler, cannot be a result of the function."""
        if (update := self._thread.update) is None:
            return
        if isinstance(handle := getattr(rate, "handle", None), private.EagerTensor):
            update.rate = handle, tf.as_dtype(rate.dtype).as_datatype_enum
        elif isinstance(rate, tf.Tensor):
            update.rate = rate
        is_in_sight = _current_graph() is self._thread.graph and len(grads) == len(update.weights)
        if is_in_sight and all(isinstance(one, tf.Tensor | tf.IndexedSlices) for one in grads):
            update.gradients = Gradients.of(variables, grads)


def _offered(graph: Any, key: int, variables: Sequence[Any], gradients: Sequence[Any]) -> list[Offered]:
    """Nothing, unless the loss depends on one that has no gradient. Only a graph shows that."""
    plan, handles = plan_of(graph), _handles_of(variables)
    losses = [
        one.loss for one in (plan.events if plan else ()) if isinstance(one, Backward) and one.key == key
    ]
    if not handles or not losses or not tf.is_symbolic_tensor(losses[-1]):
        return []
    used = variables_under(losses[-1])
    offered = [
        Offered(
            _name_of(one),
            handle,
            tf.as_dtype(one.dtype),
            gradient is None and private.number_of(handle) in used,
        )
        for one, handle, gradient in zip(variables, handles, gradients, strict=False)
    ]
    return offered if any(one.is_cut_off for one in offered) else []


def _name_of(variable: Any) -> str:
    return str(getattr(variable, "path", variable.name)).removesuffix(":0")


def _key_of(handles: Sequence[Any]) -> int:
    return hash(tuple(map(private.number_of, handles)))
