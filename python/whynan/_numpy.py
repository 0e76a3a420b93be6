"""Listens to NumPy's floating-point error reports, so that a NaN in a batch can be traced to its line."""

from __future__ import annotations

import sys
import warnings
from typing import Any

from whynan._core import Birth, recorder
from whynan._patches import Patches, guest
from whynan._stacks import Stacks

_KINDS = {"invalid value": Birth.DOMAIN, "divide by zero": Birth.POLE, "overflow": Birth.OVERFLOW}
_NEUTRAL_NAMES = {
    "divide": "div",
    "true_divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "power": "pow",
    "arccos": "acos",
    "arcsin": "asin",
    "arctanh": "atanh",
    "arccosh": "acosh",
    "reduce": "sum",
}
_stacks = Stacks()


@guest
def _record(message: str) -> None:
    problem, _, function = message.partition(" encountered in ")
    function = function.removeprefix("scalar ")
    if problem in _KINDS:
        recorder.outside_error(_stacks.current(), _NEUTRAL_NAMES.get(function, function), _KINDS[problem])


class _Log:
    """Takes the reports that NumPy would have warned of, and then warns as it would have."""

    def write(self, line: str) -> None:
        message = line.removeprefix("Warning: ").strip()
        _record(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def listen() -> None:
    """For the calling thread."""
    numpy = sys.modules["numpy"]
    if numpy.geterrcall() is None:
        getattr(numpy.seterrcall, "__wrapped__", numpy.seterrcall)(_Log())
        numpy.seterr(**{error: "log" for error, action in numpy.geterr().items() if action == "warn"})


def _stop_listening(*_: Any, **__: Any) -> None:
    numpy = sys.modules["numpy"]
    if isinstance(numpy.geterrcall(), _Log):
        numpy.seterr(**{error: "warn" for error, action in numpy.geterr().items() if action == "log"})
        getattr(numpy.seterrcall, "__wrapped__", numpy.seterrcall)(None)


def attach(patches: Patches) -> None:
    numpy = sys.modules["numpy"]
    listen()
    patches.callback(_stop_listening)
    # There is one handler: a program that sets its own gets it.
    patches.precede(numpy, "seterrcall", _stop_listening)
    patches.precede(
        numpy.errstate, "__init__", lambda _, **state: _stop_listening() if "call" in state else None
    )
