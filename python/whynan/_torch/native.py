"""The C++ dispatcher hook: built on first use against this torch, and cached."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from whynan import _core
from whynan._cache import cache_folder
from whynan._patches import Patches, as_whynan, is_interruption, never_throw
from whynan._threads import run_on_other_threads
from whynan._torch.capture import OUR_KEY, Place, plain_parts, stacks
from whynan._torch.frames import MODULE_CALL
from whynan._torch.schema import plan_for

_NATIVE = Path(__file__).parent.parent / "_native"
_SOURCES = _NATIVE / "adapters" / "torch"
_TORCH = Path(torch.__file__).parent
_MODULE = "whynan_torch_adapter"


class BuildError(Exception):
    pass


def compile_flags() -> list[str]:
    headers = _NATIVE / "include", _TORCH / "include", sysconfig.get_path("include")
    return [
        # Without NDEBUG, some of torch's classes have another layout than in its libraries.
        *("-std=c++20", "-O2", "-DNDEBUG", "-fno-plt", "-fPIC", "-fvisibility=hidden", "-w"),
        "-DAT_PER_OPERATOR_HEADERS",  # or one header brings in every op
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}",
        *(f"-isystem{folder}" for folder in headers),
    ]


def _cache_key() -> str:
    identity = [
        torch.__version__,
        torch.version.git_version,
        sys.version,
        os.uname().machine,
        os.environ.get("CXX"),
    ]
    digest = hashlib.sha256(repr(identity).encode())
    for source in sorted([*_SOURCES.iterdir(), *(_NATIVE / "include").rglob("*.h"), Path(__file__)]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:20]


def _compile(library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    program = shutil.which(compiler[0])
    if program is None:
        raise BuildError(f"no C++ compiler ({compiler[0]}) to build the PyTorch adapter with")
    log = library.with_suffix(".log")
    if not log.exists():  # or else each process of each run would fail again, slowly
        print(
            f"whynan: building the adapter for torch {torch.__version__} (once, about 40 s)", file=sys.stderr
        )
        # One unit, so that torch's headers are read once.
        unit = "".join(f'#include "{source.name}"\n' for source in sorted(_SOURCES.glob("*.cc")))
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch, library.name).absolute()
            command = [
                os.path.abspath(program),
                *compiler[1:],
                "-x",
                "c++",
                "-",
                "-o",
                str(built),
                f"-I{_SOURCES}",
                *compile_flags(),
            ]
            command += ["-shared", f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
            # The compiler looks for included files in its own folder first.
            done = subprocess.run(command, input=unit.encode(), capture_output=True, cwd=_SOURCES)
            if done.returncode == 0:
                built.replace(library)
                return
            if done.returncode > 0:
                log.write_bytes(done.stderr)
    raise BuildError(f"the PyTorch adapter did not build (see {log}, and delete it to try again)")


def _load() -> ModuleType:
    library = cache_folder() / f"torch-{_cache_key()}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with open(library.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(library)
    spec = importlib.util.spec_from_file_location(_MODULE, library)
    assert spec is not None
    return importlib.util.module_from_spec(spec)


def _without_our_key(keys_of: Any) -> Any:
    """Ops such as `cond` are dispatched in Python, which raises at a key that it does not know."""
    return lambda *args: keys_of(*args).remove(OUR_KEY)


class _ThreadWatched:
    """A class, since a generator would cost each compiled call several times as much."""

    def __init__(self, adapter: ModuleType, on: bool) -> None:
        self._adapter, self._on = adapter, on

    def __enter__(self) -> None:
        self._was_watched = self._adapter.watch_thread(self._on)

    def __exit__(self, *_: object) -> None:
        self._adapter.watch_thread(self._was_watched)


class NativeCapture:
    def __init__(self) -> None:
        self._is_watching = False
        try:
            self.adapter = _load()
            set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
            callbacks = as_whynan(plan_for), as_whynan(stacks.current), as_whynan(is_interruption)
            self.adapter.attach(_core.api, *callbacks, set_eval_frame, MODULE_CALL)
        except (OSError, ImportError, RuntimeError) as error:
            raise BuildError(f"the PyTorch adapter cannot be used ({str(error).splitlines()[0]})") from error

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with Patches() as patches:
                patches.replace(torch._ops, "key_extractor", _without_our_key)
                self._switch(True)
                yield
        finally:
            self._switch(False)

    def _switch(self, on: bool) -> None:
        self._is_watching = on
        self.adapter.activate(on)
        self.update_thread()
        never_throw(run_on_other_threads)(self.update_thread)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return _ThreadWatched(self.adapter, False)

    def watching_callback(self) -> contextlib.AbstractContextManager[None]:
        return _ThreadWatched(self.adapter, True)

    def update_thread(self) -> None:
        self.adapter.watch_thread(self._is_watching)

    def is_watching(self) -> bool:
        is_included = torch._C._dispatch_tls_is_dispatch_key_included(OUR_KEY)
        return is_included and not torch._C._dispatch_tls_is_dispatch_key_excluded(OUR_KEY)

    def run_own_op(self, op: Any, *args: Any, place: Place | None = None) -> None:
        self.adapter.stand_at(*(place or (0, 0)))
        try:
            op._op(*args)  # with no frame of torch's on the stack
        finally:
            self.adapter.stand_at(0, 0)

    def call_before_ops(self, function: Callable[[], None] | None) -> None:
        self.adapter.call_before_ops(function)

    def judge_rounding(self, tensor: object, op: str) -> None:
        if self.adapter.shadows_ops(0) and self.is_watching():
            self.adapter.judge_rounding(plain_parts(tensor), _core.define_op(op, False))

    def running_node(self) -> int:
        return int(self.adapter.running_node())

    def storage_address(self, tensor: torch.Tensor) -> int:
        return int(self.adapter.storage_address(tensor._cdata))
