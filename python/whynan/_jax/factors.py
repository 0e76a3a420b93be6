"""Makes a factorisation that is run again take the choices that it took in the program.

Other pivots or other signs are as right, but would not fit the real indices, or look like a large error.
"""

from __future__ import annotations

from typing import Any

import numpy as np

# For each output that holds vectors, the axis along which one lies.
VECTORS = {"eigh": {0: -2}, "qr": {0: -2, 1: -1}, "svd": {1: -2, 2: -1}}
_LEAST_COSINE = 0.99


def lu_with_pivots(matrix: Any, pivots: Any, permutation: Any) -> list[Any]:
    lu = np.take_along_axis(matrix, permutation[..., None], -2)
    for k in range(min(lu.shape[-2:])):
        lu[..., k + 1 :, k] /= lu[..., k, k, None]
        lu[..., k + 1 :, k + 1 :] -= lu[..., k + 1 :, k, None] * lu[..., k, None, k + 1 :]
    return [lu, pivots, permutation]


def with_signs_of(real: list[Any], primitive: str, results: list[Any]) -> list[Any]:
    """Where values are equal, any basis will do. If the results have another, the real one is kept."""
    signed = list(results)
    for index, axis in VECTORS[primitive].items():
        if index >= len(real):
            continue
        products = (real[index] * results[index]).sum(axis, keepdims=True)
        lengths = (real[index] ** 2).sum(axis, keepdims=True)
        is_same = np.abs(products) >= _LEAST_COSINE * lengths
        signed[index] = np.where(is_same, np.sign(products) * results[index], real[index])
    return signed
