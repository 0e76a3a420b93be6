"""whynan finds where a tensor program's harmful NaN or infinity was born."""

from whynan._health import Health, health

__all__ = ["Health", "health"]
