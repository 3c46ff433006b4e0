"""The ``zeroshard`` command."""

import signal
import sys

from . import _core, as_deepspeed


def main() -> int:
    # The command handles Ctrl-C itself; Python's handler would only run after it has returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.argv[1:2] in (["as-deepspeed"], ["deepspeed"]):
        as_deepspeed()
    return _core.main(["zeroshard", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
