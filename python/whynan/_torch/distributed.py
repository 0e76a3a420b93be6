"""Tells the recorder which rank this process is, and follows a collective into its callbacks."""

from __future__ import annotations

import os
from typing import Any

import torch

from whynan._core import recorder
from whynan._patches import Patches, as_program, as_whynan
from whynan._torch.capture import Capture


def follow_rank(patches: Patches) -> None:
    if not torch.distributed.is_available():
        return
    if "WHYNAN_RANK" not in os.environ:
        patches.callback(os.environ.pop, "WHYNAN_RANK", None)
    patches.precede(torch.distributed.distributed_c10d, "_update_default_pg", _join)
    _join(torch.distributed.group.WORLD)


def follow_callbacks(patches: Patches, capture: Capture) -> None:
    """DDP's communication hooks finish their work in these, on a thread of the backend's own."""

    def make(original: Any) -> Any:
        def add(future: Any, callback: Any) -> Any:
            @as_whynan
            def watched(done: Any) -> Any:
                with capture.watching_callback():
                    return as_program(callback)(done)

            return original(future, watched)

        return add

    for method in "then", "add_done_callback":
        patches.replace(torch._C.Future, method, make)


def _join(world: Any) -> None:
    if world is not None:
        os.environ["WHYNAN_RANK"] = str(world.rank())  # for the workers that it spawns
        recorder.join_job(world.rank(), world.size(), os.environ.get("TORCHELASTIC_RESTART_COUNT", ""))
