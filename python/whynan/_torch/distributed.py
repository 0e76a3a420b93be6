"""Tells the recorder which rank of which job this process is."""

from __future__ import annotations

import os
from typing import Any

import torch

from whynan._core import recorder
from whynan._patches import Patches


def follow_rank(patches: Patches) -> None:
    if not torch.distributed.is_available():
        return
    patches.precede(torch.distributed.distributed_c10d, "_update_default_pg", _join)
    _join(torch.distributed.group.WORLD)


def _join(world: Any) -> None:
    if world is not None:
        os.environ["WHYNAN_RANK"] = str(world.rank())  # for the workers that it spawns
        recorder.join_job(world.rank(), world.size(), os.environ.get("TORCHELASTIC_RESTART_COUNT", ""))
