"""`whynan.health`: finds an array's memory and dtype, and hands them to the kernels."""

from __future__ import annotations

import operator
import sys
from dataclasses import dataclass
from typing import Any

from whynan import _core

_MAX_THREADS = 2**31 - 1

# Keyed by the letters of the `struct` module, and by DLPack's DLDataTypeCode. The width completes the name.
_BUFFER_KINDS = {
    **dict.fromkeys("bhilqn", "int"),
    **dict.fromkeys("BHILQNc", "uint"),
    **dict.fromkeys("efd", "float"),
    **dict.fromkeys(("Zf", "Zd", "F", "D"), "complex"),
}
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_CUDA_DEVICES = 2, 13  # plain and managed memory
_DLPACK_BYTE_TYPES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


@dataclass(frozen=True, slots=True)
class Health:
    """What an array holds. A complex element counts as its two parts.

    `nan`, `neg_inf`, `pos_inf`, `negative`, `zero` and `positive` add up to `count`; subnormals also count
    by their sign. `min`, `max`, `mean` and `variance` (of the population) describe the finite values. With
    none, they are inf, -inf, nan and nan. For integers, `min` and `max` are exact ints.
    """

    count: int
    nan: int
    neg_inf: int
    pos_inf: int
    negative: int
    zero: int
    positive: int
    subnormal: int
    min: float
    max: float
    mean: float
    variance: float


def health(x: Any, threads: int | None = None) -> Health:
    """Summarises an array in CPU or CUDA memory, in one pass and without a copy.

    `x` is anything with DLPack or the buffer protocol, or an `ml_dtypes` array. `threads` is the most threads
    to use; by default, one for each core. Raises ValueError for anything that cannot be read.
    """
    raw, dtype = _summarize(x, thread_limit(threads))
    integers = raw.count > 0 and dtype.startswith(("int", "uint", "bool"))
    return Health(
        count=raw.count,
        nan=raw.nan,
        neg_inf=raw.neg_inf,
        pos_inf=raw.pos_inf,
        negative=raw.negative,
        zero=raw.zero,
        positive=raw.positive,
        subnormal=raw.subnormal,
        min=int(raw.min) + raw.min_remainder if integers else raw.min,
        max=int(raw.max) + raw.max_remainder if integers else raw.max,
        mean=raw.mean,
        variance=raw.variance,
    )


def thread_limit(threads: int | None) -> int:
    if threads is None:
        return 0
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or threads < 1:
        raise ValueError(f"threads must be a positive integer or None, not {threads!r}")
    return min(operator.index(threads), _MAX_THREADS)


def _summarize(x: Any, threads: int) -> tuple[_core.RawHealth, str]:
    # torch negates and conjugates lazily: the memory holds the values as they were before.
    if is_torch(x) and x.is_conj():
        real, dtype = _summarize(x.real, threads)
        return real.merge(_summarize(x.imag, threads)[0]), dtype
    if is_torch(x) and x.is_neg():
        stored, dtype = _summarize(x._neg_view(), threads)
        return stored.negate(), dtype
    array, dtype = borrow(x)
    return array.summarize(dtype, threads), dtype


def borrow(x: Any) -> tuple[_core.BorrowedArray, str]:
    """The memory of `x`, and the name of its dtype."""
    try:
        if is_torch(x):
            return _borrow_torch(x)
        if _is_ml_dtypes(x):
            return _borrow_ml_dtypes(x)
        if is_on_cuda(x):
            return _borrow_dlpack(x)
        try:
            view = memoryview(x)
        except (TypeError, ValueError, BufferError):
            if not hasattr(x, "__dlpack__"):
                raise
            return _borrow_dlpack(x)
        return _borrow_buffer(view)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise ValueError(f"cannot read this {type(x).__name__} as an array: {error}") from error


def is_torch(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_on_cuda(x: Any) -> bool:
    if is_torch(x):
        return bool(x.is_cuda)
    return hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES


def _is_ml_dtypes(x: Any) -> bool:
    scalar_type = getattr(getattr(x, "dtype", None), "type", None)
    return getattr(scalar_type, "__module__", None) == "ml_dtypes" and hasattr(x, "__array_interface__")


def _borrow_torch(x: Any) -> tuple[_core.BorrowedArray, str]:
    torch = sys.modules["torch"]
    if not x.is_cpu and not x.is_cuda:
        raise ValueError(f"it is on {x.device}, not in CPU or CUDA memory")
    dtype = str(x.dtype).removeprefix("torch.")
    x = x.detach()
    if dtype.startswith("float8"):  # older versions do not export these
        x = x.view(torch.uint8)
    array = _core.BorrowedArray.from_dlpack(torch._C._to_dlpack(x))  # to_dlpack would count as a result
    if x.is_cuda:
        array.stream = torch.cuda.current_stream(x.device).cuda_stream
    return array, dtype


def _borrow_ml_dtypes(x: Any) -> tuple[_core.BorrowedArray, str]:
    if not x.dtype.isnative:
        raise ValueError("it is big-endian")
    return _core.BorrowedArray.from_buffer(
        sys.modules["numpy"].asarray(x).view(f"u{x.itemsize}")
    ), x.dtype.name


def _borrow_buffer(view: memoryview) -> tuple[_core.BorrowedArray, str]:
    if view.format.startswith((">", "!")) and view.itemsize > 1:
        raise ValueError("it is big-endian")
    letter = view.format.lstrip("@=<>!^")
    if letter != "?" and letter not in _BUFFER_KINDS:
        raise ValueError(f"its format, {view.format!r}, is not a supported number type")
    dtype = "bool" if letter == "?" else f"{_BUFFER_KINDS[letter]}{8 * view.itemsize}"
    return _core.BorrowedArray.from_buffer(view), dtype


def _borrow_dlpack(x: Any) -> tuple[_core.BorrowedArray, str]:
    # The exporter makes the stream that we name wait for the array. It is CUDA's default stream.
    options = {"stream": 1} if is_on_cuda(x) else {}
    try:
        capsule = x.__dlpack__(max_version=(1, 1), **options)
    except TypeError:  # an exporter from before DLPack 1.0
        capsule = x.__dlpack__(**options)
    array = _core.BorrowedArray.from_dlpack(capsule)
    code, bits, lanes = array.dlpack_dtype
    if lanes == 1 and code in _DLPACK_KINDS:
        return array, f"{_DLPACK_KINDS[code]}{bits}"
    if lanes == 1 and code in _DLPACK_BYTE_TYPES:
        return array, _DLPACK_BYTE_TYPES[code]
    raise ValueError(f"its DLPack type (code {code}, {bits} bits, {lanes} lanes) is not supported")
