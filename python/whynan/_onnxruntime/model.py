"""The user's model as it was when the session was made, although its files may since be gone."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

from whynan import _core
from whynan._onnxruntime.slots import NUMPY_TYPES

_LARGEST_COPY = 4 << 20
_MAX_OPEN_FILES = 8


class HeldFile:
    """A small file is copied. A large one is kept open, which costs no memory."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._copy: bytes | None = None
        with open(path, "rb") as file:
            self._state = _state_of(file.fileno())
            self.size = self._state[0]
            if self.size <= _LARGEST_COPY:
                self._copy = file.read()
            else:
                self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)

    def expect_unchanged(self) -> None:
        if self._copy is None and _state_of(self._descriptor) != self._state:
            raise OSError(f"{self._path} has changed since it was loaded")

    def content(self) -> bytes | mmap.mmap:
        self.expect_unchanged()
        return mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) if self._copy is None else self._copy

    def read(self, offset: int, length: int) -> bytes:
        # Through a mapping of its own, so that the pages leave this process again.
        return self.content()[offset : offset + length if length else None]


def _state_of(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


@dataclass
class Extras:
    """What a program has added to its SessionOptions, which do not give it back."""

    libraries: list[str] = field(default_factory=list)
    initializers: dict[str, Any] = field(default_factory=dict)


class Model:
    """Raises OSError or `_core.Error` for what is not a readable ONNX model."""

    def __init__(self, source: str | bytes, data_folder: str, extras: Extras) -> None:
        self.extras = extras
        self._source = source if isinstance(source, bytes) else HeldFile(source)
        self._folder = os.path.abspath(data_folder if isinstance(source, bytes) else os.path.dirname(source))
        self._data: dict[str, HeldFile] = {}
        self.size = len(self._source) if isinstance(self._source, bytes) else self._source.size

        # The runtime takes data from beside the model, also where the model is a link.
        self._data_folders = [os.path.realpath(self._folder)]
        if not isinstance(source, bytes):
            self._data_folders.append(os.path.dirname(os.path.realpath(source)))

        program = _core.Program(self.content())
        survey = program.survey(partial(self._weights, lru_cache(1)(HeldFile)))
        self._surveyed: tuple[_core.Program, _core.Survey] | None = program, survey
        self.data_files = program.data_files
        self.sinks = survey.outputs
        self.sized_sinks = survey.sized_outputs
        self.has_measures = survey.has_measures
        self.checked_feeds = survey.feeds
        self.limit = survey.limit
        self.lacks_probes = survey.lacks_probes
        self.squares_float16 = survey.squares_float16
        self.trusted_weights = (
            set(program.main.inputs) & set(program.main.stored) if survey.rests_on_weights else set()
        )
        self.has_float16 = survey.has_float16
        self.is_random = survey.is_random
        self.nodes = survey.nodes
        self.outputs = program.main.outputs
        self.needs_copy = self.has_measures or not set(self.sinks) <= set(self.outputs)

    def data_path(self, name: str) -> str:
        """Empty unless it is a plain file that the runtime is sure to take."""
        path = os.path.realpath(os.path.join(self._folder, name))
        is_beside = any(os.path.commonpath([path, folder]) == folder for folder in self._data_folders)
        is_plain = not os.path.isabs(name) and os.pardir not in name.split(os.sep)
        return path if is_beside and is_plain and os.path.isfile(path) else ""

    def _weights(self, hold: Callable[[str], HeldFile], name: str, stored: _core.Stored) -> Any:
        if name in self.extras.initializers:
            given = self.extras.initializers[name]
            is_readable = stored.type in NUMPY_TYPES and given.data_type() == stored.type
            return given.numpy() if is_readable else None
        if not stored.is_raw:
            return b""
        if stored.file and not self.data_path(stored.file):
            return None
        content = hold(self.data_path(stored.file)).content() if stored.file else self.content()
        return memoryview(content)[stored.offset :][: stored.length or None]

    def write_probed(self, path: str) -> _core.AddedOutputs:
        assert self._surveyed
        program, survey = self._surveyed
        return program.write_probed(survey, [name for name in self.sinks if name not in self.outputs], path)

    def note_loaded(self) -> None:
        """The runtime has accepted the paths of its data files."""
        self._surveyed = None  # a healthy model is never replayed
        for name in self.data_files:
            path = os.path.join(self._folder, name)
            if os.path.isfile(path):  # or else the SessionOptions supply it
                self.size += os.path.getsize(path)
                if len(self._data) < _MAX_OPEN_FILES:
                    self._data[name] = HeldFile(path)

    def content(self) -> bytes | mmap.mmap:
        return self._source if isinstance(self._source, bytes) else self._source.content()

    def program(self) -> _core.Program:
        if isinstance(self._source, HeldFile):
            self._source.expect_unchanged()  # reading the mapping of a shortened file would kill the process
        return self._program

    @cached_property
    def _program(self) -> _core.Program:
        return _core.Program(self.content())

    def read(self, stored: _core.Stored) -> bytes:
        source = self._source
        if stored.file:
            source = self._data.get(stored.file) or HeldFile(os.path.join(self._folder, stored.file))
        if isinstance(source, bytes):
            return source[stored.offset : stored.offset + stored.length]
        return source.read(stored.offset, stored.length)
