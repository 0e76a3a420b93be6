"""Starts whynan in each Python process of `whynan run`, then runs the sitecustomize that this one hides."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_FRAMEWORKS = ("torch", "tensorflow", "jax", "onnxruntime")


def _start() -> None:
    import importlib.util

    # By path, since this interpreter may be of another environment, whose own packages must stay first.
    package = os.path.dirname(_HERE)
    spec = importlib.util.spec_from_file_location("whynan", os.path.join(package, "__init__.py"))
    if spec is None or spec.loader is None:
        raise ImportError(package)
    sys.modules["whynan"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module._session.join_run()


def _note_failure(error: Exception) -> None:
    import atexit

    for name in [name for name in sys.modules if name.partition(".")[0] == "whynan"]:
        del sys.modules[name]
    reason = str(error).partition("\n")[0]
    note = f"{sys.executable}, which could not load whynan ({reason}); install whynan there\n"

    def write() -> None:
        if any(name in sys.modules for name in _FRAMEWORKS):
            with open(os.path.join(os.environ["WHYNAN_TRACE"], "unwatched.txt"), "a") as notes:
                notes.write(note)

    atexit.register(write)


sys.path[:] = [entry for entry in sys.path if entry != _HERE]
if "WHYNAN_TRACE" in os.environ:
    try:
        _start()
    except Exception as failure:
        _note_failure(failure)

_this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
except ImportError as missing:
    if missing.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
