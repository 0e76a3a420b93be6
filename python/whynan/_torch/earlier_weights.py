"""Names the weights that were not finite before a `watch` block began. They would pass for data."""

from __future__ import annotations

from functools import cache

import torch

from whynan import _core
from whynan._health import health
from whynan._patches import Patches, never_throw
from whynan._stacks import define_stack, is_library, line_of, outside_frames
from whynan._torch.capture import Capture, frames, is_readable, operand_of, plain_parts
from whynan._torch.sinks import Named


def name_earlier_weights(patches: Patches, capture: Capture) -> None:
    @never_throw
    def look_at(module: torch.nn.Module) -> None:
        _introduce(capture, "parameter", module.named_parameters())
        _introduce(capture, "buffer", module.named_buffers())

    for root in frames.roots():
        look_at(root)
    frames.root_hooks.append(look_at)
    patches.callback(frames.root_hooks.remove, look_at)
    own = next((frame for frame in outside_frames() if not is_library(frame.f_code.co_filename)), None)
    variables = list(own.f_globals.items()) if own else []
    loose = [(name, value) for name, value in variables if type(value) is torch.nn.Parameter]
    never_throw(_introduce)(capture, "parameter", loose)


@cache
def _op(kind: str) -> int:
    return _core.define_op(kind, False)


def _introduce(capture: Capture, kind: str, tensors: Named) -> None:
    """The recorder passes over a tensor whose making it has seen."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        for name, tensor in tensors:
            for part in plain_parts(tensor):
                if not (is_readable(part) and part.is_cpu and part.is_floating_point()):
                    continue
                found = health(part)
                if found.nan or found.pos_inf or found.neg_inf:
                    lines = [line_of(f) for f in outside_frames() if not is_library(f.f_code.co_filename)]
                    stack = define_stack(lines, _core.Runtime.TORCH, str(name))
                    _core.Call(_op(kind), stack, [], 0, 0, 0, False).after([operand_of(capture, part)], None)
