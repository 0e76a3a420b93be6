"""Looks for the processes below a `watch` block that have not joined its recording, as `whynan run` does."""

from __future__ import annotations

import _thread
import os
import sys
import time

from whynan._core import Descendants, recorder
from whynan._patches import Patches, never_throw

VARIABLE = "WHYNAN_VARIABLES"
_ADVICE = "run the whole program under `whynan run`"
_start_thread, _sleep = _thread.start_new_thread, time.sleep  # before anything patches them


class Lookout:
    """Its thread runs only from the start of a command until no process is left."""

    def __init__(self, patches: Patches) -> None:
        self._descendants: Descendants | None = Descendants(_ADVICE)
        self.file = self._descendants.file
        self._looks_in = 0  # a pid, since a fork has no such thread
        self._starts = 0
        patches.callback(setattr, self, "_descendants", None)

    def expect_process(self) -> None:
        self._starts += 1
        if self._looks_in != os.getpid() and not sys.is_finalizing():
            self._looks_in = os.getpid()
            try:
                _start_thread(never_throw(self._keep_looking), ())
            except RuntimeError:  # no thread is to be had, so the last look must do
                self._looks_in = 0

    def _keep_looking(self) -> None:
        period = self._descendants.period if self._descendants else 0
        while True:
            starts = self._starts
            _sleep(period)
            if not self._look() and starts == self._starts:
                self._looks_in = 0
                return

    def _look(self) -> bool:
        """False if there is no process."""
        if (descendants := self._descendants) is not None:
            descendants.look()
        return descendants is not None and not descendants.is_empty

    def report(self) -> None:
        self._look()
        for gap in self._descendants.take_unwatched() if self._descendants else ():
            recorder.unwatched(gap.decode(errors="backslashreplace"), True)
