"""The ``ringway`` command."""

import signal
import sys

from ringway import _native


def main() -> int:
    # Python's handler would only set a flag, and the interpreter does not run again to see it.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    args = sys.argv[1:]
    lead = sys.orig_argv[1 : len(sys.orig_argv) - len(args)]
    return _native.run_command([sys.executable, *lead], args)


if __name__ == "__main__":
    sys.exit(main())
