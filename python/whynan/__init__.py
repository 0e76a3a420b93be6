"""whynan finds where a tensor program's harmful NaN or infinity was born."""

from whynan import _core
from whynan._health import Health, health
from whynan._session import StoppedOnFault
from whynan._watch import Finding, Frame, Run, watch

__version__: str = _core.version
__all__ = ["Finding", "Frame", "Health", "Run", "StoppedOnFault", "health", "watch"]
