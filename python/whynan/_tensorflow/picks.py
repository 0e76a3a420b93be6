"""The picked elements of variables and of gradients, out of the program's sight."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from whynan._core import tensorflow as native
from whynan._steps import Picked, picked, picks_of
from whynan._tensorflow import private


def picks_of_tensor(tensor: Any, parameters: int) -> Picked:
    if not native.is_array_on_gpu(tensor):
        return picked(private.array_of(tensor), parameters)
    elements = math.prod(tensor.shape)
    bounds = [-1], [0], [elements], [picks_of(elements, parameters)[1]]
    flat, *rest = (private.tensor_of_array(np.array(bound, np.int64)) for bound in bounds)
    with tf.device(tensor.backing_device):
        (row,) = private.run_op("Reshape", [tensor, flat], ("T", tensor.dtype, "Tshape", tf.int64), 1)
        (part,) = private.run_op("StridedSlice", [row, *rest], ("T", tensor.dtype, "Index", tf.int64), 1)
    return private.array_of(part).astype(np.float64)


def picks_of_gradient(parts: Sequence[Any], shape: Sequence[int], parameters: int) -> Picked:
    """`parts` has a tensor, or its picked elements, or the rows of a sparse one and their indices."""
    elements = math.prod(shape)
    count, stride = picks_of(elements, parameters)
    if len(parts) == 1:
        return picks_of_tensor(parts[0], parameters)
    width = elements // shape[0]
    values, indices = private.array_of(parts[0]).reshape(-1, width), private.array_of(parts[1]).reshape(-1)
    rows, columns = np.divmod(np.arange(count) * stride, width)
    wanted, places = np.unique(rows, return_inverse=True)
    is_wanted = np.isin(indices, wanted)
    sums = np.zeros((len(wanted), width))
    np.add.at(sums, np.searchsorted(wanted, indices[is_wanted]), values[is_wanted].astype(np.float64))
    return sums[places, columns]
