"""The `whynan` command: hands this interpreter to the native program."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).parent
    # Python ignores these, and a program that we start would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    environment = {**os.environ, "WHYNAN_PYTHON": sys.executable, "WHYNAN_PACKAGE": str(package)}
    os.execve(package / "_native" / "whynan", ["whynan", *sys.argv[1:]], environment)
