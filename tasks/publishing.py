"""restore and release, and a merge's check of its destinations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from regraft.config import RunConfig
from regraft.errors import RegraftError, StoppedError, UnfinishedError, together
from regraft.formatting import few
from regraft.launch.fingerprint import run_fingerprint
from regraft.merging.outcome import uploads_left
from regraft.process.calls import call_in_child
from regraft.publish import backup, release
from regraft.publish.wiping import HeldBackError, why_undo_ends
from regraft.tasks.policy import step
from regraft.tasks.run import Run


@step("check destinations")
def check_destinations(run: Run) -> None:
    for url in run.work.publishing.destinations:
        call_in_child(url, partial(run.work.sender.check, url), run.work.stop)


@step("restore")
def restore(run: Run) -> str | None:
    return call_in_child("restore", partial(backup.restore, run.work.sender), run.work.stop)


def restored(run: Run, config: RunConfig) -> bool:
    """Whether the backup was ahead of the disk, and has been fetched."""
    if config.train.node_rank or not config.publish.destinations:
        return False
    run.work.traits = run_fingerprint(config.job())
    return run.with_retries(restore)() is not None


@step("release")
def release_machine(run: Run, top: Path, trained_here: bool, last_words: Callable[[], None]) -> None:
    if left := uploads_left(run.work, run.work.scan()):
        raise HeldBackError(f"{few(left)} is not done")
    release.release(run.work.sender, top, trained_here, last_words)


@contextmanager
def releasing(run: Run, top: Path, *, trained_here: bool, allowed: bool = True) -> Iterator[None]:
    """Releases the machine after the body, even if that failed. Not if it was stopped: someone is at the machine."""
    run.release_pending &= allowed
    if not run.release_pending:
        yield
        return
    release.release_commands(run.work.publishing)
    errors: list[BaseException] = []
    try:
        yield
    except StoppedError:
        raise
    except RegraftError as error:
        errors.append(error)

    def last_words() -> None:
        ending = why_undo_ends(run.work.sender, top)
        run.notify(next(iter(errors), None), "The machine is being released" + (f"; {ending}." if ending else "."))
        run.reporter.event("machine.releasing", run.work.root)
        run.reporter.flush()

    try:
        run.with_retries(release_machine)(top, trained_here, last_words)
    except RegraftError as error:
        run.reporter.event("release.held", run.work.root, reason=str(error))
        kind = UnfinishedError if isinstance(error, HeldBackError) else RegraftError
        errors.append(kind(f"the machine was not released: {str(error).rstrip('.')}."))
    else:
        run.release_pending, run.has_said_goodbye = False, True
        run.summary += "; the machine is released"
    if errors:
        raise together(errors)
