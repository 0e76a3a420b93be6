"""TensorFlow's schema, for the native program, which runs this as `ANSWER_FILE JOB ARGUMENTS...`."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from whynan._cache import cache_folder

_MODULES = {
    "GraphDef": ("tensorboard.compat.proto.graph_pb2", "tensorflow.core.framework.graph_pb2"),
    "DebugOptions": ("tensorboard.compat.proto.debug_pb2", "tensorflow.core.protobuf.debug_pb2"),
    "SavedModel": ("tensorflow.core.protobuf.saved_model_pb2",),
}


class Unusable(Exception):
    pass


def _message(name: str) -> Any:
    # TensorBoard's copies come first, since they import in a fraction of the time.
    for module in _MODULES[name]:
        with contextlib.suppress(ImportError):
            return getattr(importlib.import_module(module), name)()
    raise Unusable(f"a {name} in text needs TensorFlow's schema: pip install tensorflow")


def _op_list() -> bytes:
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        raise Unusable("it does not say what its ops give, so TensorFlow must: pip install tensorflow")
    key = hashlib.sha256(repr((spec.origin, os.stat(spec.origin).st_mtime_ns)).encode()).hexdigest()[:20]
    cached = cache_folder() / f"tensorflow-ops-{key}.pb"
    with contextlib.suppress(OSError):
        return cached.read_bytes()
    session = importlib.import_module("tensorflow.python.client.pywrap_tf_session")
    ops: bytes = session.TF_GetBuffer(session.TF_GetAllOpList())
    with contextlib.suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        partial = cached.with_suffix(f".{os.getpid()}")
        partial.write_bytes(ops)
        partial.replace(cached)
    return ops


def _convert(job: str, name: str, path: str) -> bytes:
    message = _message(name)
    text_format = importlib.import_module("google.protobuf.text_format")
    try:
        content = Path(path).read_bytes()
        if job == "to-text":
            return bytes(text_format.MessageToBytes(message.FromString(content)))
        return bytes(text_format.Parse(content.decode("utf-8-sig"), message).SerializeToString())
    except OSError as error:
        raise Unusable(f"{path}: cannot be read: {error.strerror}") from error
    except (text_format.ParseError, UnicodeError, RecursionError) as error:
        raise Unusable(f"{path}: not a {name} in text: {error!s:.300}") from error


def main(answer: str, job: str, *arguments: str) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        Path(answer).write_bytes(_op_list() if job == "op-list" else _convert(job, *arguments))
    except Unusable as error:
        Path(answer).write_bytes(os.fsencode(str(error)))
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
