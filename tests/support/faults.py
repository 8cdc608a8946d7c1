"""Makes this process meet a fault at its Nth change to the disk: `kill`, or the name of an errno."""

import errno
import os
import signal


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
