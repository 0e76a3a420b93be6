"""The Replayer of replay/replayer.h, for adapters in Python: a function from a Trial to a Replay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from whynan._core import Operand, Place, Value


class Replay(NamedTuple):
    twins: Sequence[Value | Operand] = ()
    alive: Sequence[Value | Operand] = ()
    obstacle: str = ""
    ops: int = 0
    is_exact: bool = True
    can_redraw: bool = False
    refused_at: Place | None = None
