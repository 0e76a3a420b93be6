"""The `whynan` command: hands this interpreter to the native program.

It stands outside the package, whose import takes longer than most commands.
"""

import os
import sys


def main() -> None:
    import signal  # late, since every Python that starts imports this package, for `rejoin`

    package = os.path.join(os.path.dirname(os.path.dirname(__file__)), "whynan")
    # Python ignores these, and a program that we start would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    environment = {**os.environ, "WHYNAN_PYTHON": sys.executable, "WHYNAN_PACKAGE": package}
    os.execve(f"{package}/_native/whynan", ["whynan", *sys.argv[1:]], environment)
