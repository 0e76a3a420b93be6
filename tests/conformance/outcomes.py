"""What a program can see of one case, in a form that two processes can compare."""

import contextlib
import hashlib
import io
import re
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

SAMPLE_SIZE = 64


class Array(NamedTuple):
    kind: str  # class, dtype, shape, and whatever else has to be equal
    digest: str
    sample: np.ndarray | None  # evenly spaced elements, if they are floats


def array_of(elements, *traits):
    elements = np.asarray(elements)
    content = repr(elements.tolist()).encode() if elements.dtype.hasobject else elements.tobytes()
    sample = None
    if elements.dtype.kind in "fc" or "float" in elements.dtype.name:
        sample = elements.reshape(-1)[:: elements.size // SAMPLE_SIZE + 1]
        sample = sample.astype(complex if elements.dtype.kind == "c" else float)
    kind = " ".join(map(str, (elements.dtype, elements.shape, *traits)))
    return Array(kind, hashlib.sha1(content).hexdigest(), sample)


def without_addresses(text):
    return re.sub(r"0x[0-9a-f]{6,}", "0x", text)


def described(value, tensor):
    """`tensor` describes a framework's own tensors, and gives None for anything else."""
    if isinstance(value, np.ndarray | np.generic | float | complex):
        return array_of(value, type(value).__name__)
    if isinstance(value, Mapping):
        return {str(key): described(item, tensor) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [type(value).__name__, *(described(item, tensor) for item in value)]
    if (found := tensor(value)) is not None:
        return found
    return repr(value) if isinstance(value, str | bytes | int | None) else type(value).__qualname__


def outcome_of(case, tensor):
    outcome = {"result": None, "error": None}
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # they come whenever garbage is collected
        try:
            outcome["result"] = described(case(), tensor)
        except Exception as error:
            outcome["error"] = without_addresses(f"{type(error).__qualname__}: {error}")
    outcome["warnings"] = [
        without_addresses(
            f"{warning.filename}:{warning.lineno}: {warning.category.__name__}: {warning.message}"
        )
        for warning in caught
    ]
    return outcome


def differences(plain, watched, tolerance, path=""):
    """With a `tolerance` of 0, floats have to have the same bits."""
    if isinstance(plain, Array) and isinstance(watched, Array):
        if plain.kind != watched.kind:
            yield f"{path}: {plain.kind} unwatched, {watched.kind} watched"
        elif plain.digest != watched.digest and not _are_close(plain.sample, watched.sample, tolerance):
            yield f"{path}: other elements: {plain.sample!s:.200} unwatched, {watched.sample!s:.200} watched"
    elif isinstance(plain, dict) and isinstance(watched, dict):
        for key in plain | watched:
            pair = plain.get(key, "nothing"), watched.get(key, "nothing")
            yield from differences(*pair, tolerance, f"{path}/{key}")
    elif type(plain) is type(watched) is list and len(plain) == len(watched):
        for index, pair in enumerate(zip(plain, watched, strict=True)):
            yield from differences(*pair, tolerance, f"{path}/{index}")
    elif type(plain) is not type(watched) or type(plain) is list or plain != watched:
        yield f"{path}: {plain!s:.400} unwatched, {watched!s:.400} watched"


def _are_close(plain, watched, tolerance):
    if not tolerance or plain is None:
        return False
    size = np.abs(plain).max(initial=1, where=np.isfinite(plain))
    return np.allclose(plain, watched, 0, tolerance * size, equal_nan=True)
