"""Starts the shadow, which follows rounding error. The adapter hands it the ops."""

from __future__ import annotations

import os
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from whynan import _core

if TYPE_CHECKING:
    from whynan._session import Session


def start_shadow(session: Session, adapter: ModuleType) -> None:
    if "WHYNAN_NO_SAMPLES" in os.environ:  # for tests and counts of the steps between samples
        return
    constructors = torch._C._VariableFunctions.tensor, torch._C._VariableFunctions.as_tensor
    in_float64 = {"dtype": torch.float64, "device": "cpu"}
    given = torch.Tensor, _core.define_op("cast", True), constructors, in_float64
    stop = partial(adapter.start_shadow, None, *given)
    adapter.start_shadow(_core.shadow_api, *given)
    session.patches.callback(stop)
    session.patches.precede(torch.cuda, "empty_cache", adapter.shadow_let_go)
    # An op that the shadow ran during a capture would become part of the graph.
    session.patches.precede(torch.cuda.CUDAGraph, "capture_begin", lambda *_, **__: stop())
