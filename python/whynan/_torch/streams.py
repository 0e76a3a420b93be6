"""Tells the recorder how to find torch's current CUDA stream."""

from __future__ import annotations

import contextlib
import ctypes
import os

from whynan._core import recorder


def share_streams() -> None:
    # Part of torch's stable C interface. A build for the CPU lacks the library, and has no stream to find.
    with contextlib.suppress(OSError, AttributeError):
        library = ctypes.CDLL("libtorch_cuda.so", os.RTLD_NOLOAD)
        function = library.aoti_torch_get_current_cuda_stream
        recorder.use_streams(ctypes.cast(function, ctypes.c_void_p).value or 0)
