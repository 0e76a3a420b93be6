"""Reaches the threads that are running already, since only a thread itself can set its framework's hooks.

Each runs the tasks as soon as it goes on with Python code. It is not woken, and is left as it was afterwards.
"""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable
from types import CodeType

from whynan import _core
from whynan._patches import never_throw

_tasks: list[Callable[[], None]] = []


@never_throw
def _run_tasks() -> None:
    for task in _tasks:
        task()


def run_on_other_threads(task: Callable[[], None]) -> None:
    """Earlier tasks run again with it, so a task has to be fit to run any number of times."""
    if task not in _tasks:
        _tasks.append(task)
    if sys.version_info >= (3, 12):
        _monitor_other_threads()
    else:
        _core.trace_other_threads_once(_run_tasks)


# From 3.12, a tracer on one idle thread slows them all. So only the code where they stand is monitored.
if sys.version_info >= (3, 12):
    _NAME = "whynan"
    _UNASSIGNED_TOOLS = (4, 3)
    _waiting: dict[int, set[CodeType]] = {}  # by thread

    def _tool() -> int:
        tool = next(tool for tool in _UNASSIGNED_TOOLS if sys.monitoring.get_tool(tool) in (_NAME, None))
        if sys.monitoring.get_tool(tool) is None:
            sys.monitoring.use_tool_id(tool, _NAME)
            sys.monitoring.register_callback(tool, sys.monitoring.events.INSTRUCTION, _on_instruction)
        return tool

    def _monitor_other_threads() -> None:
        for thread, top in sys._current_frames().items():
            if thread != threading.get_ident():
                codes = {frame.f_code for frame, _ in traceback.walk_stack(top)}
                _waiting[thread] = codes | _waiting.get(thread, set())
                for code in codes:
                    sys.monitoring.set_local_events(_tool(), code, sys.monitoring.events.INSTRUCTION)

    @_core.as_whynan
    def _on_instruction(*_: object) -> None:
        if codes := _waiting.pop(threading.get_ident(), None):
            for code in codes.difference(*_waiting.values()):
                sys.monitoring.set_local_events(_tool(), code, 0)
            _run_tasks()
