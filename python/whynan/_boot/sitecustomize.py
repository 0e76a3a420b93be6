"""Readies whynan in each Python process of `whynan run`, then runs the sitecustomize that this one hides.

whynan itself is loaded only after NumPy or a framework. A process has room for one C++ runtime, and by then
the program's own libraries have chosen it.

Where this folder is not first on the path, _whynan_launcher.rejoin runs this file, under another name. So
does a worker that a `watch` block has spawned.
"""

import os
import sys

TYPE_CHECKING = False  # `typing` would be one more module that hides a file of the program's
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(_HERE)
_FRAMEWORKS = ("torch", "tensorflow", "jax", "onnxruntime")


class Start:
    def __init__(self, environment: "Mapping[str, str]") -> None:
        # Now, since the program may change its environment.
        self._environment = {name: text for name, text in environment.items() if name.startswith("WHYNAN_")}
        self._failure = ""

    def wait_for_imports(self) -> None:
        import atexit
        from importlib.machinery import EXTENSION_SUFFIXES, SourceFileLoader

        # By path, since this interpreter may be of another environment, whose own packages must stay first.
        loader = SourceFileLoader("whynan._imports", os.path.join(_PACKAGE, "_imports.py"))
        imports = sys.modules.get(loader.name)
        if imports is None:
            sys.modules[loader.name] = imports = type(sys)(loader.name)
            loader.exec_module(imports)
        # Another version of Python needs a whynan of its own.
        if os.path.exists(os.path.join(_PACKAGE, "_core" + EXTENSION_SUFFIXES[0])):
            imports.locations["whynan"] = os.path.join(_PACKAGE, "__init__.py")
        imports.when_imported("whynan", self._join)
        imports.when_imported("numpy", self._load)
        for name in _FRAMEWORKS:
            imports.when_imported(name, self._load_or_say_why_not)
        atexit.register(self._leave)  # before the program's own, so that it runs after them
        self._tell_launcher()

    def _tell_launcher(self) -> None:
        """It takes any other process with a framework for unwatched."""
        path = self._environment.get("WHYNAN_VARIABLES", "")
        try:
            # Once the launcher has ended, the path may be another process's.
            if os.readlink(path).startswith("/memfd:whynan-variables"):
                with open(path, "ab") as variables:
                    variables.write(b"%d\0" % os.getpid())
        except OSError:
            pass

    def _load(self) -> None:
        self._attempt(lambda: __import__("whynan"))

    def _join(self) -> None:
        self._attempt(lambda: sys.modules["whynan._session"].join_run(self._environment))

    def _attempt(self, step: "Callable[[], object]") -> None:
        if not self._failure:
            try:
                step()
            except Exception as error:
                self._failure = str(error).partition("\n")[0] or type(error).__name__

    def _load_or_say_why_not(self) -> None:
        self._load()
        if self._failure:
            note = f"{sys.executable}, which could not load whynan ({self._failure}); install whynan there"
            folder = self._environment["WHYNAN_TRACE"]
            try:
                mode = 0o666 if os.stat(folder).st_mode & 0o022 else 0o600  # others may have joined the run
                path = os.path.join(folder, "unwatched.txt")
                with open(path, "a", opener=lambda name, flags: os.open(name, flags, mode)) as notes:
                    print(note, file=notes)
            except OSError:
                print(f"whynan: not watched: {note}", file=sys.stderr)

    def _leave(self) -> None:
        if not self._failure and (session := sys.modules.get("whynan._session")):
            session.leave_run()


def _as_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    # An older Python cannot read _imports.py. The launcher will see if it loads a framework.
    if "WHYNAN_TRACE" in os.environ and "whynan._imports" not in sys.modules and sys.hexversion >= 0x3070000:
        Start(os.environ).wait_for_imports()

    this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
    except ImportError as missing:
        if missing.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    _as_sitecustomize()
elif __name__ == "spawned" and not getattr(sys.modules.get("whynan._session"), "current", None):
    Start(globals()["VARIABLES"]).wait_for_imports()
