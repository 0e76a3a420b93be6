"""Finds an overflow inside a norm's kernel, which divides by it and so gives finite results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from whynan._core import SAFE_TO_SQUARE, Step
from whynan._onnxruntime.slots import Inputs, Slot

# Next to this, a norm's epsilon is nothing.
_LARGE = 2.0**12
_TOLERANCE = 0.05


def result_if_overflowed(
    step: Step, inputs: Inputs, result: Slot, run: Callable[[Inputs], list[Slot]]
) -> Any:
    """The true result, masked where the node's is right. None if all of it is.

    Many norms have no float64 kernel. But a norm's result does not depend on the scale of its input.
    """
    terms = [slot for slot in inputs[: step.normalised_inputs()] if slot]
    if not terms or not all(isinstance(t.data, np.ndarray) and t.data.dtype.kind == "f" for t in terms):
        return None
    sizes = [np.nan_to_num(np.abs(term.data), posinf=0) for term in terms]
    largest = max(float(size.max(initial=0)) for size in sizes)
    if largest <= SAFE_TO_SQUARE:
        return None
    factor = (
        SAFE_TO_SQUARE / 2 / 2.0 ** (np.frexp(largest)[1].item() - 1)
    )  # a power of two changes no rounding
    scaled = [Slot(term.data * factor, term.type) for term in terms]
    exact = run([*scaled, *inputs[len(terms) :]])[0].data
    is_large = sum(size * factor for size in sizes) > _LARGE
    is_wrong = is_large & np.isfinite(result.data) & (abs(exact - result.data) > _TOLERANCE * abs(exact))
    return np.ma.array(exact, mask=~is_wrong) if is_wrong.any() else None
