"""Reports to training/idle_watch.h the variables that a loss depends on, and that get no gradient from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from whynan import _core
from whynan._core import Trainable
from whynan._tensorflow import private
from whynan._tensorflow.compiled import read_variable
from whynan._tensorflow.picks import picks_of_tensor

# Few elements show whether a variable has changed, so it is picked from as if there were so many of them.
_AS_ONE_OF = 512
_USE_NO_VALUES = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VariableShape"}
_READS = {"ReadVariableOp", "ResourceGather"}


class Offered(NamedTuple):
    """A variable that an optimizer was given."""

    name: str
    handle: Any
    dtype: Any
    is_cut_off: bool


def variables_under(loss: Any) -> set[int]:
    """The numbers of their handles. One that only a loop, a branch or a call reads is left out."""
    seen, waiting = {loss.op}, [loss.op]
    while waiting:
        op = waiting.pop()
        sources = {tensor.op for tensor in op.inputs} - seen if op.type not in _USE_NO_VALUES else set()
        seen |= sources
        waiting += sources
    read = {op.inputs[0].op for op in seen if op.type in _READS}
    captured = (outer for outer, inner in getattr(loss.graph, "captures", ()) if inner.op in read)
    return {private.number_of(handle) for handle in captured if isinstance(handle, private.EagerTensor)}


def survey(health: _core.TrainingHealth, variables: Sequence[Offered], step: int, site: int) -> None:
    """With a `site` of 0, it only looks for changes."""
    parts = [
        picks_of_tensor(read_variable(one.handle, one.dtype.as_datatype_enum), _AS_ONE_OF)
        for one in variables
    ]
    trainables = [
        Trainable(
            private.number_of(one.handle),
            one.name,
            _core.dtype_named(one.dtype.name),
            len(part),
            0,
            False,
            False,
            one.is_cut_off,
            True,
            False,
        )
        for one, part in zip(variables, parts, strict=True)
    ]
    values = np.concatenate(parts)
    health.survey(trainables, values.ctypes.data, step, site)
