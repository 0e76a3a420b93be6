"""What only Python sees: data that arrives, values that leave, and calls of grad."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from whynan._core import LibraryRole, Place, Sink, training, values, xla_calls
from whynan._jax import internals
from whynan._jax.calls import Calls
from whynan._jax.context import Context, live_context
from whynan._jax.devices import uses_reductions
from whynan._jax.internals import FOLDER, Array, concrete, jax, thread
from whynan._jax.jaxprs import LOSS, WEIGHTS, is_float
from whynan._jax.ops import op_for
from whynan._jax.pending import Pending
from whynan._jax.rounding import Rounding
from whynan._jax.slots import Slot, held_slot, slot_of
from whynan._jax.steps import JaxSteps
from whynan._jax.training import Training
from whynan._patches import as_program, as_whynan, never_throw
from whynan._stacks import has_role, is_library, outside_frames
from whynan._values import value_of

if TYPE_CHECKING:
    from whynan._session import Session


class Boundary:
    def __init__(
        self,
        session: Session,
        calls: Calls,
        pending: Pending,
        gradients: Training,
        rounding: Rounding,
        steps: JaxSteps,
    ) -> None:
        self._steps = steps
        self._session = session
        self._calls = calls
        self._pending = pending
        self._training = gradients
        self._rounding = rounding
        self._contexts: dict[object, Context] = {}
        self._sites: dict[object, int] = {}

    def _stack(self) -> int:
        return live_context(self._contexts).stack

    def arrive(self, data: Any, result: Any) -> None:
        if thread.is_ours or isinstance(data, jax.Array):
            return
        given = [data] if isinstance(result, Array) else jax.tree_util.tree_leaves(data)
        if all(map(_is_no_news, given)):  # which spares a wait for the device
            return
        sources = set(map(id, given))
        for array in jax.tree_util.tree_leaves(result):
            if isinstance(array, Array) and id(array) not in sources and _is_readable(array):
                slot = held_slot(array)
                if not slot.is_finite:
                    self._pending.catch_up()
                    values.identify(slot.value)
                    if not slot.value.has_origins:
                        values.introduce(self._stack(), slot.value)

    def escape(self, array: Any) -> None:
        if thread.is_ours or array.is_deleted() or not array.is_fully_addressable:
            return
        if not _is_read_by_program() or jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
            return
        is_clean = uses_reductions() and self._pending.is_clean(array)
        self._rounding.judge_result(array)
        if is_clean:
            return
        self._pending.catch_up()
        if not values.holds_origins():
            return
        slot = held_slot(array)
        if not slot.is_finite or not is_float(array.aval):  # indices may have been picked by a NaN
            is_loss = training.is_bad_loss(slot.value)
            values.judge(Sink.ESCAPE, self._stack(), "item", [slot.value], differentiable=is_loss)
            self._session.stop_if_faulty()

    def around_gradient(self, forward: Callable[[], Any], weights: Any) -> Any:
        """`forward` gives the loss, the backward pass and any further results."""
        if thread.is_ours or _is_inside_gradient() or _is_trial():
            return forward()
        leaves = [leaf for leaf in jax.tree_util.tree_leaves(weights) if isinstance(leaf, jax.Array)]
        site = self._site(leaves)
        if internals.is_staging():
            never_throw(_mark)(WEIGHTS, site, leaves)
            loss, backward, *rest = forward()
            never_throw(_mark)(LOSS, site, loss)
            if self._steps.has_optax:
                backward = _Backward(
                    backward, never_throw(functools.partial(self._steps.mark_gradient, loss))
                )
            return loss, backward, *rest
        never_throw(self._begin)(site, leaves)
        loss, backward, *rest = forward()
        never_throw(self._judge_loss)(loss)
        return loss, _Backward(backward, never_throw(functools.partial(self._end, site, loss))), *rest

    def _site(self, weights: list[Any]) -> int:
        """One line may train several models in turn."""
        frame = next((f for f in outside_frames() if not is_library(f.f_code.co_filename)), None)
        key = frame and (frame.f_code.co_filename, frame.f_lineno), tuple(leaf.shape for leaf in weights)
        return self._sites.setdefault(key, len(self._sites))

    def _begin(self, site: int, weights: list[Any]) -> None:
        self._pending.catch_up()
        self._calls.finish()
        slots = _readable(weights)
        xla_calls.set_weights([slot.value.home for slot in slots])
        known = [slot_of(np.empty(0), slot.value.home) for slot in slots] if uses_reductions() else slots
        training.weights_are(site, [slot.value for slot in known])  # a home that never repeats says it all
        self._training.begin(site, slots, self._stack())
        self._session.stop_if_faulty()

    def _judge_loss(self, loss: Any) -> None:
        self._pending.catch_up()
        self._rounding.judge_loss(loss)
        for slot in _readable(loss):
            if not slot.is_finite:
                training.loss_seen(slot.value, 0, self._stack())

    def _end(self, site: int, loss: Any, gradients: Any) -> None:
        self._pending.catch_up()
        self._steps.eager_gradient(loss, gradients)
        self._rounding.judge_gradients(gradients)
        slots = _readable(gradients)
        finite = [slot.value for slot in slots if slot.is_finite]
        values.passes(Place(op_for("grad"), 0, backward=True), finite, 1)
        if len(finite) == len(slots):
            training.gradient_ended(site, False)


class _Backward:
    """Stands for a backward pass, and shows its gradients to `end`."""

    def __init__(self, backward: Any, end: Callable[[Any], None]) -> None:
        self._backward, self._end = backward, end

    @as_whynan
    def __call__(self, cotangent: Any) -> Any:
        gradients = as_program(self._backward)(cotangent)
        self._end(gradients)
        return gradients

    @as_whynan
    def with_logs(self, cotangent: Any) -> Any:
        gradients, logs = as_program(self._backward.with_logs)(cotangent)
        self._end(gradients)
        return gradients, logs


def _is_inside_gradient() -> bool:
    return "jvp()" in internals.scopes_of(internals.current_source())


def _is_trial() -> bool:
    """A line search tries points where the function may have no value, and takes no step by doing so."""
    codes = (frame.f_code for frame in outside_frames())
    around_loop = itertools.dropwhile(lambda code: code.co_name != "while_loop", codes)
    return any(has_role(LibraryRole.LINE_SEARCH, code.co_filename, code.co_name) for code in around_loop)


def _mark(kind: str, site: int, marked: Any) -> None:
    """An op that nothing uses survives vmap and scan in the jaxpr, and is dropped before it is compiled."""
    with jax.named_scope(f"{kind}{site}"):
        jax.lax.optimization_barrier(marked)


def _is_no_news(data: Any) -> bool:
    if type(data) is np.ndarray:
        return data.flags.c_contiguous and value_of(data).is_finite()
    return isinstance(data, jax.Array) or (
        type(data) in (int, float) and abs(data) <= 1
    )  # finite in any type


def _is_readable(array: Any) -> bool:
    if not (is_float(array.aval) and array.is_fully_addressable):
        return False
    return uses_reductions() or next(iter(array.devices())).platform == "cpu"


def _readable(tree: Any) -> list[Slot]:
    arrays = map(concrete, jax.tree_util.tree_leaves(tree))
    return [held_slot(array) for array in arrays if isinstance(array, Array) and _is_readable(array)]


def _is_read_by_program() -> bool:
    for frame in outside_frames():
        code = frame.f_code
        if not code.co_filename.startswith(FOLDER):
            return True
        if not has_role(LibraryRole.READER, code.co_filename, code.co_name):
            return False
    return False
