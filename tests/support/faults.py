"""`faults.py FAULT N ARGUMENT…` runs a regraft command that meets FAULT at its Nth change to the disk.

FAULT is `kill`, or the name of an errno. The exit status is 99 if the command made fewer than N changes.
"""

import errno
import os
import signal
import sys

from regraft.cli import main

NEVER_REACHED = 99


def arm(fault, countdown):
    def guarded(function):
        def call(*arguments, **options):
            if next(countdown, None) == 1:
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(getattr(errno, fault), os.strerror(getattr(errno, fault)))
            return function(*arguments, **options)

        return call

    for name in ("fsync", "pwritev", *(("rename", "unlink", "rmdir", "mkdir") if fault == "kill" else ())):
        setattr(os, name, guarded(getattr(os, name)))


if __name__ == "__main__":
    changes_left = iter(range(int(sys.argv[2]), 0, -1))
    arm(sys.argv[1], changes_left)
    status = main(sys.argv[3:])
    sys.exit(NEVER_REACHED if next(changes_left, None) else status)
