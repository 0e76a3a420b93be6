"""Hooks in other packages, which the program cannot notice and which can all be undone.

Code that the program calls without knowing it is wrapped in `as_whynan`: it is then hidden from debuggers,
and the program's signal handlers wait until it returns. Where it calls the program's or a framework's code
for the program, it wraps that in `as_program`, which also takes our frames off the stack and out of
tracebacks. `Patches` and `never_throw` do both for you. python/bindings/proxies.cc has the mechanism.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from whynan import _core
from whynan._core import as_program, as_whynan, recorder

__all__ = ["Patches", "as_program", "as_whynan", "is_interruption", "never_throw"]


class Patches(contextlib.ExitStack):
    def replace(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replaces `owner.name` by `make(original)`. The result looks, compares and pickles as before."""
        original = getattr(owner, name)
        own = vars(owner).get(name)
        # The names show in the error for a call with wrong arguments.
        hook = functools.update_wrapper(
            make(as_program(original)), original, ("__name__", "__qualname__"), ()
        )
        is_module = isinstance(owner, ModuleType)
        pickled = getattr, (_PickledModule(owner.__name__) if is_module else owner, name)
        binds = not (is_module and isinstance(original, BuiltinFunctionType))
        proxy = _core.in_place_of(original, hook, pickled, binds)
        setattr(owner, name, proxy)

        @self.callback
        def undo() -> None:
            # If the program has put a patch of its own over ours, that one stays.
            if vars(owner).get(name) is proxy:
                delattr(owner, name) if own is None else setattr(owner, name, own)

    def precede(self, owner: Any, name: str, hook: Callable[..., None]) -> None:
        """Calls `hook` with the arguments of each call of `owner.name`, before it."""
        safe_hook = never_throw(hook)

        def make(original: Any) -> Any:
            def preceded(*args: Any, **kwargs: Any) -> Any:
                safe_hook(*args, **kwargs)
                return original(*args, **kwargs)

            return preceded

        self.replace(owner, name, make)

    def follow(self, owner: Any, name: str, hook: Callable[[Any], None]) -> None:
        """Calls `hook` with the result of each call of `owner.name`."""
        safe_hook = never_throw(hook)

        def make(original: Any) -> Any:
            def followed(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                safe_hook(result)
                return result

            return followed

        self.replace(owner, name, make)


class _PickledModule:
    """Unpickles as the module, in a process that need not have whynan."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self._name,)


def is_traced() -> bool:
    """Whether a compiler is reading the caller, and not running it. An adapter puts its own test here."""
    return False


def is_interruption(error: BaseException) -> bool:
    """Whether a signal handler or another thread raised it, so that it belongs to the program."""
    if not isinstance(error, Exception) or _core.is_from_handler(error):
        return True
    # Another thread can only name a class, and the error appears where nothing raises one.
    last = error.__traceback__
    if error.args or vars(error) or last is None or isinstance(error, MemoryError | StopIteration):
        return False
    while last.tb_next is not None:
        last = last.tb_next
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS"


def never_throw(hook: Callable[..., object]) -> Callable[..., None]:
    """A failure in `hook` is reported as a blind spot, and never reaches the program."""

    def guarded(*args: Any, **kwargs: Any) -> None:
        if is_traced():
            return
        try:
            hook(*args, **kwargs)
        except Exception as error:
            if is_interruption(error):
                raise
            recorder.unwatched(f"a hook of whynan's failed: {type(error).__name__}: {error!s:.200}", True)

    return as_whynan(guarded)
