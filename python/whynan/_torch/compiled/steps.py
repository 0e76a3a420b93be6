"""Keeps the end of an optimizer's step in sight, though Dynamo traces the hook that tells of it."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.eval_frame import skip_code
from torch.optim.optimizer import register_optimizer_step_post_hook

from whynan._patches import Patches, as_whynan, never_throw
from whynan._torch.frames import STEP_WRAPPER

Optimizers = list[weakref.ref[torch.optim.Optimizer]]

# Dynamo traces one frame at a time in the whole process.
_traced: Optimizers = []


def follow_traced_steps(patches: Patches) -> None:
    # Torch's own optimizers break the graph on both sides of `step`, which leaves the hooks a frame with no
    # ops. It may as well run. Any other step is inlined whole, and then it ends with its region.
    skip_code(STEP_WRAPPER)
    patches.callback(register_optimizer_step_post_hook(_after_step).remove)


def take_traced_steps() -> Optimizers:
    """The optimizers that have stepped in what was traced since the last call."""
    taken = _traced[:]
    _traced.clear()
    return taken


@as_whynan
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        comptime(_while_tracing)


def _while_tracing(context: Any) -> None:
    never_throw(_note)(context)


def _note(context: Any) -> None:
    variable = context.get_local("optimizer")._i_will_not_complain_if_bc_breaks_VariableTracker()
    reference = weakref.ref(variable.value)
    if not any(known is reference for known in _traced):  # as after `super().step()`
        _traced.append(reference)
