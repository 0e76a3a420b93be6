"""Changes to other packages that can all be undone."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from whynan._core import recorder


class Patches(contextlib.ExitStack):
    def replace(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replaces `owner.name` by `make(original)`."""
        original = getattr(owner, name)
        inherited = name not in vars(owner)
        setattr(owner, name, functools.wraps(original)(make(original)))
        self.callback(delattr, owner, name) if inherited else self.callback(setattr, owner, name, original)

    def precede(self, owner: Any, name: str, hook: Callable[..., None]) -> None:
        """Calls `hook` with the arguments of each call of `owner.name`, before it."""
        safe_hook = guest(hook)

        def make(original: Any) -> Any:
            def preceded(*args: Any, **kwargs: Any) -> Any:
                safe_hook(*args, **kwargs)
                return original(*args, **kwargs)

            return preceded

        self.replace(owner, name, make)

    def follow(self, owner: Any, name: str, hook: Callable[[Any], None]) -> None:
        """Calls `hook` with the result of each call of `owner.name`."""
        safe_hook = guest(hook)

        def make(original: Any) -> Any:
            def followed(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                safe_hook(result)
                return result

            return followed

        self.replace(owner, name, make)


def is_traced() -> bool:
    """Whether a compiler is reading the caller, and not running it. An adapter puts its own test here."""
    return False


def guest(hook: Callable[..., object]) -> Callable[..., None]:
    """A failure in `hook` is reported as a blind spot, and never reaches the program."""

    def guarded(*args: Any, **kwargs: Any) -> None:
        if is_traced():
            return
        try:
            hook(*args, **kwargs)
        except Exception as error:
            recorder.unwatched(f"a hook of whynan's failed: {type(error).__name__}: {error!s:.200}", True)

    return guarded
