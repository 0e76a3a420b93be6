"""whynan finds where a tensor program's harmful NaN or infinity was born.

PYTEST_DONT_REWRITE: pytest would warn that it cannot, since `whynan run` imports this first.
"""

import importlib
from types import ModuleType

from whynan import _core
from whynan._health import Health, health
from whynan._load import Link, ModuleError, RecordedNode, RecordedTensor, Recording, load
from whynan._quantised import Ranking, rank_quantised
from whynan._session import StoppedOnFault
from whynan._watch import Finding, Frame, Run, watch

__version__: str = _core.version
__all__ = [
    "Finding",
    "Frame",
    "Health",
    "Link",
    "ModuleError",
    "Ranking",
    "RecordedNode",
    "RecordedTensor",
    "Recording",
    "Run",
    "StoppedOnFault",
    "health",
    "load",
    "rank_quantised",
    "watch",
]


def __getattr__(name: str) -> ModuleType:
    # These two import NumPy, which a watched program may not have loaded yet, or at all.
    if name in ("summary", "tfdbg"):
        return importlib.import_module(f"whynan.{name}")
    raise AttributeError(f"module 'whynan' has no attribute {name!r}")
