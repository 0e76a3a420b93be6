"""What a program has bound to an IOBinding, which does not give its inputs back."""

from __future__ import annotations

import contextlib
import ctypes
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort  # type: ignore[import-untyped]

from whynan._onnxruntime.slots import UnreadableError, on_host
from whynan._patches import Patches, never_throw

# By TensorProto.DataType, which a program may give in place of a NumPy type.
_DTYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8"}


class Memory(NamedTuple):
    """An input that was bound by its address."""

    device: str
    element_type: Any
    shape: Sequence[int]
    address: int

    def array(self) -> np.ndarray[Any, Any]:
        name = _DTYPES.get(self.element_type) if isinstance(self.element_type, int) else self.element_type
        if self.device != "cpu" or name is None:
            raise UnreadableError(f"memory on the device {self.device}")
        size = math.prod(self.shape) * np.dtype(name).itemsize
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))
        return memory.view(np.dtype(name)).reshape(self.shape)


class Bound:
    def __init__(self, is_complete: bool) -> None:
        self.is_complete = is_complete  # not if the binding was made before the recording began
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, int | None] = {}  # in the runtime's order, with the address if it is given

    def feeds(self) -> dict[str, Any]:
        if not self.is_complete:
            raise UnreadableError("inputs that were bound earlier")
        return {name: _readable(data) for name, data in self.inputs.items()}

    def save_overwritten(self) -> dict[str, Any]:
        """A state that is bound as both input and output is gone after the run."""
        written = {address for address in self.outputs.values() if address}
        saved = {}
        for name, data in self.inputs.items() if written else ():
            if _address_of(data) in written:
                try:
                    saved[name] = np.array(_readable(data))
                except UnreadableError:
                    continue  # `feeds` will say so, if there is a replay
        return saved


def _address_of(data: Any) -> int | None:
    if isinstance(data, Memory):
        return data.address
    if isinstance(data, np.ndarray):
        return data.ctypes.data
    return data.data_ptr() if hasattr(data, "is_tensor") and data.is_tensor() else None


def _readable(data: Any) -> Any:
    return data.array() if isinstance(data, Memory) else on_host(data)


_bound: weakref.WeakKeyDictionary[Any, Bound] = weakref.WeakKeyDictionary()


def bound_to(binding: Any) -> Bound:
    return _bound.get(binding._iobinding) or Bound(False)


def note_bindings(patches: Patches) -> None:
    """The hooks name their arguments as the runtime does, since a program may pass them by name."""

    def create(binding: Any, session: Any) -> None:
        _bound[binding._iobinding] = Bound(True)

    def bind_cpu_input(binding: Any, name: str, arr_on_cpu: Any) -> None:
        bound_to(binding).inputs[name] = arr_on_cpu

    def bind_input(
        binding: Any,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        bound_to(binding).inputs[name] = Memory(device_type, element_type, tuple(shape), buffer_ptr)

    def bind_ortvalue_input(binding: Any, name: str, ortvalue: Any) -> None:
        bound_to(binding).inputs[name] = ortvalue

    def bind_output(binding: Any, name: str, *args: Any, buffer_ptr: int | None = None, **_: Any) -> None:
        bound_to(binding).outputs[name] = args[4] if len(args) > 4 else buffer_ptr

    def bind_ortvalue_output(binding: Any, name: str, ortvalue: Any) -> None:
        bound_to(binding).outputs[name] = _address_of(ortvalue)

    def clear_binding_inputs(binding: Any) -> None:
        bound_to(binding).inputs.clear()

    def clear_binding_outputs(binding: Any) -> None:
        bound_to(binding).outputs.clear()

    def following(hook: Any) -> Any:
        """What the runtime refuses is not bound."""

        def make(original: Any) -> Any:
            def bind(*args: Any, **kwargs: Any) -> None:
                original(*args, **kwargs)
                safe_hook(*args, **kwargs)

            return bind

        safe_hook = never_throw(hook)
        return make

    patches.replace(ort.IOBinding, "__init__", following(create))
    for hook in (
        bind_cpu_input,
        bind_input,
        bind_ortvalue_input,
        bind_output,
        bind_ortvalue_output,
        clear_binding_inputs,
        clear_binding_outputs,
    ):
        patches.replace(ort.IOBinding, hook.__name__, following(hook))


@contextlib.contextmanager
def probing(binding: Any, probes: Sequence[str]) -> Iterator[None]:
    """Binds the probes for one run. A single output cannot be unbound, so the program's are bound anew."""
    names = list(bound_to(binding).outputs)
    for name in probes:
        binding.bind_output(name)
    try:
        yield
    finally:
        if probes:
            outputs = binding.get_outputs()
            binding.clear_binding_outputs()
            for name, value in zip(names, outputs, strict=False):
                binding.bind_ortvalue_output(name, value) if value.has_value() else binding.bind_output(name)
