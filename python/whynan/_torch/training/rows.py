"""Finds the rows of a batch that have made the loss jump, as its backward pass reaches the last layer."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any

import torch

from whynan import _core
from whynan._patches import never_throw
from whynan._torch.capture import Capture
from whynan._torch.training.samples import local_part, unseen

# The derivatives of layers, and the names under which they save their inputs.
_LAYERS = {"AddmmBackward0": "mat1", "MmBackward0": "self", "ConvolutionBackward0": None}
_RESHAPES = "ViewBackward0", "UnsafeViewBackward0"
_MAX_NODES = 256  # between the loss and that layer
_MAX_GRADIENT = 1 << 22  # elements of a trial's


def try_rows(loss: torch.Tensor, health: _core.TrainingHealth, capture: Capture) -> list[Callable[[], None]]:
    """Returns what is to be called after the pass."""
    waiting: collections.deque[tuple[Any, Any]] = collections.deque([(loss.grad_fn, None)])
    for _ in range(_MAX_NODES):
        if not waiting:
            break
        node, reader = waiting.popleft()
        if type(node).__name__ in _LAYERS:
            hook = never_throw(
                lambda given, node=node, reader=reader: _try(node, reader, given[0], health, capture)
            )
            return [node.register_prehook(hook).remove]
        waiting += [(child, node) for child, _ in getattr(node, "next_functions", ()) if child is not None]
    return []


def _saved_input(layer: Any) -> torch.Tensor | None:
    name = _LAYERS[type(layer).__name__]
    # A checkpoint lets each saved tensor be unpacked only once, and the program needs that for itself.
    if name is None or getattr(getattr(layer, f"_raw_saved_{name}"), "unpack_hook", True) is not None:
        return None
    saved = getattr(layer, f"_saved_{name}")
    return local_part(saved) if saved is not None else None


def _try(layer: Any, reader: Any, given: Any, health: _core.TrainingHealth, capture: Capture) -> None:
    with unseen(capture):
        slopes = local_part(given) if given is not None else None
        if slopes is None or slopes.dim() < 2:
            return
        slopes = slopes.flatten(1)
        inputs = _saved_input(layer)
        inputs = slopes.new_ones(len(slopes), 1) if inputs is None else inputs
        # A layer takes the tokens of all sequences as one matrix, and a reshape then parts them again.
        shape = reader._input_metadata[0].shape if type(reader).__name__ in _RESHAPES else []
        batch = shape[0] if len(shape) > 2 and math.prod(shape[:-1]) == len(slopes) else len(slopes)
        norms = [torch.linalg.vector_norm(part, dim=1).double() for part in (slopes, inputs)]
        rows = _core.heavy_rows(torch._C.TensorBase.tolist((norms[0] * norms[1]).view(batch, -1).sum(1)))
        if not rows:
            return
        is_kept = torch.ones(batch, dtype=torch.bool, device=slopes.device)
        is_kept[rows] = False
        is_kept = is_kept.repeat_interleave(len(slopes) // batch)
        stride = -(-slopes.shape[1] * inputs.shape[1] // _MAX_GRADIENT)
        slopes, inputs = slopes[:, ::stride].double(), inputs.double()
        gradients = slopes.T @ inputs, slopes[is_kept].T @ inputs[is_kept]
        indices = _core.dataset_indices(rows, batch)
        health.add_trial(
            rows, indices, *(float(gradient.norm()) * math.sqrt(stride) for gradient in gradients)
        )
