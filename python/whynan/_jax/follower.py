"""Runs a jaxpr again, one equation at a time, and hands each to the shadow."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from whynan._core import Place, RoundingSink
from whynan._jax import costs
from whynan._jax.context import Context
from whynan._jax.evaluate import compiled, evaluate
from whynan._jax.jaxprs import LOSS, PRINTS, mark_of, stored
from whynan._jax.numpy_forms import has_numpy_form, in_numpy
from whynan._jax.ops import place_of
from whynan._jax.walker import IDENTITIES, Iteration, Walker
from whynan._shadow import Compute, Shadow, TooLargeError, Traced, is_followed

# These work on the bits of a float, or round it on purpose.
_ON_BITS = {"bitcast_convert_type", "nextafter", "reduce_precision"}
# Its eigenvalues come in any order.
_NOT_FOLLOWED = {*_ON_BITS, "eig", "schur"}

_compiled_sampler = functools.lru_cache(64)(compiled)


def place_for(primitive: str, context: Context) -> Place:
    # Whatever a derivative's rule does in the forward pass may be on the way to the loss.
    return place_of(primitive, context, (), passes_on=True)


class Follower(Walker[Traced]):
    """For one call. Of its losses only the first is judged, and afterwards it has that one's gradients."""

    def __init__(
        self, shadow: Shadow, traced: Callable[[Any], Traced], has_room: Callable[[int, int], bool]
    ) -> None:
        self._shadow = shadow
        self._traced = traced
        self._has_room = has_room  # for so many ops, and so much work
        self._from_backward: weakref.WeakKeyDictionary[Traced, None] = weakref.WeakKeyDictionary()
        self.known: dict[Any, Any] = {}  # real results by their variables, which spare a compilation
        self.ops = 0
        self.work = 0
        self.has_loss = False
        self.gradients: list[Traced] = []

    def array_of(self, tensor: Traced) -> Any:
        return tensor.data

    def captured(self, const: Any) -> Traced:
        return self._traced(const)

    def literal(self, literal: Any) -> Traced:
        if np.ndim(literal.val) or not isinstance(literal.aval.dtype, np.dtype):
            return self._traced(literal.val)
        return Traced(np.asarray(literal.val, literal.aval.dtype))

    def row(self, whole: Traced, index: int, context: Context) -> Traced:
        if whole.value is None or not whole.value.is_inexact:
            return Traced(whole.data[index, ...])
        return self.move("slice", lambda x: x[index, ...], [whole], context)

    def stack_for(self, aval: Any) -> _Rows:
        return _Rows(self, stored(aval))

    def chosen(self, takes_new: Any, new: Traced, old: Traced, context: Context) -> Traced:
        return self.move("select_n", functools.partial(np.where, takes_new), [new, old], context)

    def iterate(
        self, loop: Any, body: Any, turn: int, arguments: list[Traced], context: Context, at: Iteration
    ) -> list[Traced]:
        self.work += 1
        if not self._has_room(self.ops, self.work):
            raise TooLargeError
        return self.run(body, arguments, context, at)

    def apply(self, eqn: Any, operands: list[Traced], context: Context, at: Iteration) -> list[Traced]:
        name = eqn.primitive.name
        is_in_pass = context.is_differentiated or context.is_transposed
        if self._from_backward and not is_in_pass and any(o in self._from_backward for o in operands):
            self.end_backward()
        if costs.is_sampler(eqn):
            self.work += costs.work_of(eqn)
            return list(map(Traced, _compiled_sampler(eqn.params["jaxpr"])(*(o.data for o in operands))))
        if (results := self.enter(eqn, operands, context, at)) is not None:
            return results
        if name == "custom_linear_solve":
            counts = eqn.params["const_lengths"]
            own = operands[counts.matvec + counts.vecmat :][: counts.solve]
            return self.run(eqn.params["jaxprs"].solve, own + operands[sum(counts) :], context, at)
        if name in IDENTITIES:
            if not self.has_loss and mark_of(eqn)[0] == LOSS and not context.is_differentiated:
                self.has_loss = True
                self._shadow.judge(RoundingSink.LOSS, place_for("item", context), operands[0])
            return operands
        if name in PRINTS:
            for operand in operands:
                self._shadow.judge(RoundingSink.RESULT, place_for("item", context), operand)
        return self._compute(eqn, operands, context) if eqn.outvars else []

    def end_backward(self) -> None:
        """What the backward pass made and later ops still need are the gradients."""
        self.gradients = self.gradients or list(self._from_backward)
        self._from_backward.clear()

    def move(
        self, primitive: str, function: Callable[..., Any], inputs: list[Traced], context: Context
    ) -> Traced:
        """For what a loop does with no equation."""
        self.work += costs.OP
        result = function(*(given.data for given in inputs))
        return self._follow(primitive, lambda arrays, _: [function(*arrays)], inputs, [result], context)[0]

    def _compute(self, eqn: Any, operands: list[Traced], context: Context) -> list[Traced]:
        name = eqn.primitive.name
        self.work += costs.work_of(eqn)
        compute: Compute = functools.partial(_in_numpy if has_numpy_form(eqn) else evaluate, eqn)
        if eqn.outvars[0] in self.known:
            results = [self.known[var] for var in eqn.outvars]
        else:
            made = zip(compute([operand.data for operand in operands], None), eqn.outvars, strict=True)
            results = [np.asarray(result).astype(stored(var.aval).dtype, copy=False) for result, var in made]
        if name in _NOT_FOLLOWED:
            return list(map(Traced, results))
        if name == "lu":
            compute = functools.partial(_lu, results[1:])
        return self._follow(name, compute, operands, results, context)

    def _follow(
        self, primitive: str, compute: Compute, inputs: list[Traced], results: list[Any], context: Context
    ) -> list[Traced]:
        if not any(is_followed(array.dtype) for array in (*results, *(given.data for given in inputs))):
            return list(map(Traced, results))
        self.ops += 1
        outputs = self._shadow.follow(place_for(primitive, context), compute, inputs, results)
        if context.is_transposed and self.has_loss and not self.gradients:
            self._from_backward.update((output, None) for output in outputs if output.value is not None)
        return outputs


class _Rows:
    def __init__(self, follower: Follower, aval: Any) -> None:
        self._follower = follower
        self._aval = aval
        self._rows: dict[int, Traced] = {}

    def put(self, index: int, row: Traced) -> None:
        self._rows[index] = row

    def whole(self, context: Context) -> Traced:
        if not self._rows:
            return Traced(np.zeros(self._aval.shape, self._aval.dtype))
        rows = [self._rows[index] for index in range(len(self._rows))]
        return self._follower.move("stack", lambda *arrays: np.stack(arrays), rows, context)


def _in_numpy(eqn: Any, operands: list[Any], _: Any) -> list[Any]:
    return in_numpy(eqn, operands)


def _lu(choices: list[Any], operands: list[Any], _: Any) -> list[Any]:
    return _lu_with_pivots(operands[0], *choices)


def _lu_with_pivots(matrix: Any, pivots: Any, permutation: Any) -> list[Any]:
    """Other pivots are as right, but would not fit the real indices."""
    lu = np.take_along_axis(matrix, permutation[..., None], -2)
    for k in range(min(lu.shape[-2:])):
        lu[..., k + 1 :, k] /= lu[..., k, k, None]
        lu[..., k + 1 :, k + 1 :] -= lu[..., k + 1 :, k, None] * lu[..., k, None, k + 1 :]
    return [lu, pivots, permutation]
