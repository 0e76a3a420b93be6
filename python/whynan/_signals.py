"""Makes the program's signal handlers wait while a hook runs, so that what they raise reaches the program."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import threading
from collections.abc import Callable
from typing import Any

from whynan import _core
from whynan._patches import Patches

_set_handler, _get_handler = _signal.signal, _signal.getsignal


def defer_handlers(patches: Patches) -> None:
    def setting(original: Any) -> Any:
        return lambda number, handler: _core.programs_handler(original(number, _deferring(handler)))

    def getting(original: Any) -> Any:
        return lambda number: _core.programs_handler(original(number))

    # The functions of `signal` look these up on each call.
    patches.replace(_signal, "signal", setting)
    patches.replace(_signal, "getsignal", getting)
    _change_handlers(_deferring)
    patches.callback(_change_handlers, _core.programs_handler)


def _deferring(handler: Any) -> Any:
    # Ctrl-C does not wait, so that it can stop a long replay. No hook catches KeyboardInterrupt.
    if not callable(handler) or handler is _signal.default_int_handler:
        return handler
    return _core.as_handler(_core.programs_handler(handler))


def _change_handlers(change: Callable[[Any], Any]) -> None:
    def change_all() -> None:
        for number in _signal.valid_signals():
            handler = _get_handler(number)
            if (changed := change(handler)) is not handler:
                _core.keeping_action(number, functools.partial(_set_handler, number, changed))

    if threading.current_thread() is threading.main_thread():
        change_all()
    else:
        _core.call_on_main_thread(change_all)
