"""`whynan run model.onnx --input NAME=FILE.npy`: runs a model once, and then replays it in full."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import onnxruntime as ort  # type: ignore[import-untyped]

from whynan._onnxruntime.runs import watch_on
from whynan._onnxruntime.slots import NUMPY_TYPES

_FATAL_ONLY = 4
_LFS_POINTER = b"version https://git-lfs"


class UsageError(Exception):
    """Its text names the file and the cause."""


def check_model(path: str, assignments: list[str]) -> None:
    session = _load_model(path)
    feeds = _load_feeds(path, session, assignments)
    if watch := watch_on(session):
        watch.look_inside()
    try:
        outputs = session.run(None, feeds)
    except Exception as error:
        raise RuntimeError(f"{path}: ONNX Runtime could not run it: {error}") from None
    for declared, data in zip(session.get_outputs(), outputs, strict=True):
        form = f"{data.dtype} {list(data.shape)}" if isinstance(data, np.ndarray) else declared.type
        print(f"{declared.name}: {form}")


def main() -> int:
    try:
        check_model(sys.argv[1], sys.argv[2:])
    except (UsageError, RuntimeError) as error:
        text = "".join(letter if letter.isprintable() else " " for letter in str(error))
        print(f"whynan: {text.strip()}", file=sys.stderr)
        # After a failed run there may be a verdict: a NaN can have made the bad index.
        return 2 if isinstance(error, UsageError) else 1
    return 0


def _load_model(path: str) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    try:
        _expect_content(path)
        return ort.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=0)
    except UsageError:
        raise
    except Exception as error:
        if "PROTOBUF" in str(error):
            raise UsageError(f"{path}: not an ONNX model, or one that is cut off") from None
        raise UsageError(f"{path}: ONNX Runtime cannot load it: {error}") from None


def _expect_content(path: str) -> None:
    try:
        with open(path, "rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    if not start:
        raise UsageError(f"{path}: the file is empty")
    if start == _LFS_POINTER:
        raise UsageError(f"{path}: this is a Git LFS pointer; fetch the file with `git lfs pull`")


def _load_feeds(model: str, session: Any, assignments: list[str]) -> dict[str, Any]:
    declared = {
        input.name: input for input in [*session.get_inputs(), *session.get_overridable_initializers()]
    }
    feeds = {}
    for assignment in assignments:
        name, _, path = assignment.partition("=")
        if not path:
            raise UsageError(f"--input {assignment}: write it as NAME=FILE.npy")
        if name not in declared:
            known = ", ".join(map(_describe, session.get_inputs())) or "none"
            raise UsageError(f"{model}: it has no input {name}; its inputs are {known}")
        if name in feeds:
            raise UsageError(f"--input {name} is given twice")
        feeds[name] = _load_array(path)
        _expect_fit(model, path, feeds[name], declared[name])
    for input in session.get_inputs():
        if input.name not in feeds and not input.type.startswith("optional"):
            raise UsageError(
                f"{model}: the input {_describe(input)} is missing; add --input {input.name}=FILE.npy"
            )
    return feeds


def _load_array(path: str) -> np.ndarray[Any, Any]:
    _expect_content(path)
    try:
        with open(path, "rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # a bad header also gives errors of the tokenizer, or of memory
        raise UsageError(f"{path}: not a .npy file of numbers or text: {error}") from None
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def _expect_fit(model: str, path: str, array: np.ndarray[Any, Any], input: Any) -> None:
    wanted = f"but {model} takes {_describe(input)}"
    type = input.type.removeprefix("optional(")[: -1 if input.type.startswith("optional") else None]
    if type not in NUMPY_TYPES or NUMPY_TYPES[type] != (object if array.dtype.kind == "U" else array.dtype):
        raise UsageError(f"{path}: its dtype is {array.dtype}, {wanted}")
    # The runtime lists no axes both for a scalar and for an unknown rank.
    sizes = zip(input.shape, array.shape, strict=False)
    if (input.shape and len(input.shape) != array.ndim) or any(
        isinstance(a, int) and a != b for a, b in sizes
    ):
        raise UsageError(f"{path}: its shape is {list(array.shape)}, {wanted}")


def _describe(input: Any) -> str:
    shape = ", ".join("?" if size is None else str(size) for size in input.shape)
    return f"{input.name} ({NUMPY_TYPES.get(input.type, input.type)} [{shape}])"
