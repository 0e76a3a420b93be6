"""Tells a framework's optimizer objects apart for the TrainingTracker."""

from __future__ import annotations

import weakref

from whynan._core import training

_alive: dict[int, weakref.ref[object]] = {}
# These are reported later, since an object may be collected while the recorder's lock is held.
_freed: list[int] = []


def optimizer_id(optimizer: object) -> int:
    while _freed:
        freed = _freed.pop()
        del _alive[freed]
        training.optimizer_freed(freed)
    key = id(optimizer)
    if key not in _alive:
        _alive[key] = weakref.ref(optimizer, lambda _: _freed.append(key))
    return key
