"""Hooks on arrays: where they are read, deleted and made from outside data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from whynan import _core
from whynan._jax.internals import (
    Array,
    jax,
)
from whynan._patches import Patches, as_program, as_whynan, never_throw


def on_read(patches: Patches, is_wanted: Callable[[], object], hook: Callable[[Any], None]) -> None:
    """`hook` gets each array that is about to be read, while `is_wanted` or a value has an origin."""
    original = vars(Array)["_value"]
    holds_origins = _core.values.holds_origins
    safe_hook = never_throw(hook)
    get_value = as_program(original.fget)

    @as_whynan
    def note(array: Any) -> None:
        if is_wanted() or holds_origins():
            safe_hook(array)

    @as_whynan
    def read(array: Any) -> Any:
        note(array)
        return get_value(array)

    Array._value = property(read)
    patches.callback(setattr, Array, "_value", original)
    patches.precede(Array, "__dlpack__", lambda array, **_: note(array))
    _core.watch_buffer_reads(Array, note, always=True)
    patches.callback(_core.watch_buffer_reads, Array, None)


def before_deletion(patches: Patches, hook: Callable[[], None]) -> None:
    original = vars(Array)["delete"]
    safe_hook, delete = never_throw(hook), as_program(original)

    @as_whynan
    def after_hook(array: Any) -> None:
        safe_hook()
        delete(array)

    Array.delete = after_hook
    patches.callback(setattr, Array, "delete", original)


def on_arrival(patches: Patches, hook: Callable[[Any, Any], None]) -> None:
    """`hook` gets the data that the program turns into arrays, and those arrays."""
    safe_hook = never_throw(hook)

    def make(original: Any) -> Any:
        def convert(*args: Any, **options: Any) -> Any:
            result = original(*args, **options)
            if args:
                safe_hook(args[0], result)
            return result

        return convert

    for owner, name in (jax.numpy, "array"), (jax.numpy, "asarray"), (jax, "device_put"):
        patches.replace(owner, name, make)
