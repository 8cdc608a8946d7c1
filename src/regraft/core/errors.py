"""The classes of all errors that regraft raises. Every message names the file, the cause and the fix."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class RegraftError(Exception):
    """The base class of regraft's errors: something that the user asked for was not done."""

    exit_status = 1


class InputError(RegraftError):
    """A permanent error: trying again is useless until an input changes."""


class LaterFormatError(InputError):
    """A later release of regraft wrote the file, so this release must leave it unchanged."""


class TransientError(RegraftError):
    """A fault that may be gone at the next try: a full disk, an I/O error, a killed child."""


class BusyError(TransientError):
    """Another process holds the lock on a folder that this process needs to write."""


class DamagedOutputError(RegraftError):
    """Something that regraft wrote, such as a graft, no longer matches the sizes and hashes recorded for it."""


class UsageError(RegraftError):
    """The command line or the config is wrong."""

    exit_status = 2


class UnfinishedError(RegraftError):
    """Nothing failed, but the command ended before all of its work was done."""

    exit_status = 3


class StoppedError(UnfinishedError):
    """The work ended early because regraft was asked to stop, for example by a signal."""


STOPPED = "stopped. Run the same command again to carry on."
_NO_ROOM = "The disk or its quota is full: free some space and run the command again."
_FIXES: dict[int | None, str] = {
    errno.ENOSPC: _NO_ROOM,
    errno.EDQUOT: _NO_ROOM,
    errno.EFBIG: "The file is larger than this file system or `ulimit -f` allows.",
    errno.EACCES: "Check its permissions.",
    errno.EPERM: "Check its permissions.",
    errno.EROFS: "Choose a folder that can be written.",
    errno.ENOENT: "Check that it was not moved or deleted while regraft ran.",
}


@contextmanager
def explaining_os_errors(subject: object) -> Iterator[None]:
    """Turns an OSError in the `with` block into a TransientError that names the error's file, or else `subject`."""
    try:
        yield
    except OSError as error:
        raise explained(error, subject) from error


def explained(error: OSError, subject: object) -> TransientError:
    """Returns an OSError as a TransientError that names the file, the cause and the fix."""
    fix = _FIXES.get(error.errno, "Check the path and its disk, then run the command again.")
    return TransientError(f"{error.filename or subject}: {error.strerror or error}. {fix}")


def together(errors: list[BaseException]) -> BaseException:
    """Returns one error that stands for several. It is an UnfinishedError only if all of them are.

    An error that is not a RegraftError is a bug or an interrupt, and is returned by itself.
    """
    if len(errors) == 1 or not all(isinstance(error, RegraftError) for error in errors):
        return next((error for error in errors if not isinstance(error, RegraftError)), errors[0])
    kind = UnfinishedError if all(isinstance(error, UnfinishedError) for error in errors) else RegraftError
    return kind("\n".join(map(str, errors)))
