"""Looks at ROOT again and again, and starts whatever has become possible, until there is nothing left to wait for."""

import logging
import math
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from regraft.errors import BusyError, DamagedOutputError, RegraftError, TransientError, explaining_os_errors
from regraft.layouts.checkpoint import Checkpoint
from regraft.layouts.discovery import newest_complete
from regraft.merging.background import Background
from regraft.merging.other_trainer import may_be_running, rotation_warning
from regraft.merging.work import Work, upload_of
from regraft.publish import backup, grafts
from regraft.retention.delete import Cleaned
from regraft.retention.plan import plan_for
from regraft.rundir.classify import State
from regraft.rundir.markers import WATCH_LOCK, Markers, lock_in
from regraft.rundir.resuming import resume_in
from regraft.rundir.scan import CheckpointStatus
from regraft.rundir.staging import remove_stale_staging_files
from regraft.rundir.uploads import Uploads

_CLEANING = "clean-up"
_SCORING = "scoring"
BACKING_UP = "the backup"
BACKING_UP_UNDO = "the backup of the undo records"
AUDITING = "the check of the copies"
_ROOT_SECONDS = 0.1  # Between looks for a ROOT that is not there yet.
_BUSY_SECONDS = 0.5  # Before asking again for a lock that another process holds.
_BESIDE_TRAINER_SECONDS = 2.0

log = logging.getLogger(__name__)
Mode = Literal["once", "watch", "scheduled"]


@dataclass(frozen=True)
class Steps:
    graft: Callable[[Checkpoint], object]  # With its verification, and its retries.
    clean_up: Callable[[set[str]], Cleaned]  # Given the checkpoints to leave alone.
    evaluate: Callable[[Checkpoint], object]
    publish: Callable[[CheckpointStatus], object]
    back_up: Callable[[Checkpoint], object]
    report: Callable[[list[CheckpointStatus]], None] = lambda statuses: None
    # Left out: Work's own.
    verify: Callable[[Checkpoint], object] | None = None  # Of a graft that was there already.
    back_up_undo: Callable[[], object] | None = None


class Watcher:
    """With a `trainer`, it watches until that has ended, and then drains what is left."""

    def __init__(self, work: Work, steps: Steps, mode: Mode = "once", trainer: Background | None = None) -> None:
        self._work, self._steps, self._mode, self._trainer = work, steps, mode, trainer
        self._running: dict[str, tuple[Background, str]] = {}  # With the key of the inputs that it was started on.
        self._not_before: dict[tuple[str, str], float] = {}  # By name and key.
        self._damage: Counter[str] = Counter()
        self._looked_at: set[str] = set()
        self._said: set[str] = set()
        self._outline: object = None
        self._reading_back = ""  # One at a time.
        self._presence, self._is_present = ExitStack(), False
        self._last_news = time.monotonic()
        self._next_look = math.inf
        self.failures: dict[str, str] = {}
        self.cleanup_failures: dict[str, str] = {}
        self.awaited: set[str] = set()  # Every checkpoint that was seen complete and without its graft.

    def run(self) -> None:
        work = self._work
        with explaining_os_errors(work.root), self._presence:
            self._show_presence()
            remove_stale_staging_files(work.root)
            work.expect_uploads(only_these=self._trainer is not None)
            while True:
                work.wake.clear()
                self._show_presence()
                training = self._trainer is not None and not self._trainer.done
                started, self._next_look = time.monotonic(), math.inf
                self._collect()
                statuses = work.scan()
                self._note_trainer(statuses, training)
                self._note_news(statuses)
                self._start_grafts(statuses)
                self._start_read_backs(statuses)
                self._start_scoring(statuses)
                self._start_audit()
                self._start_backup(statuses)
                self._start_publishing(statuses, training)
                self._start_cleaning(statuses)
                self._steps.report(statuses)
                wait = self._wait(training)
                if wait is None:
                    return
                # Looking takes at most half of the time, however many checkpoints there are.
                time.sleep(time.monotonic() - started)
                work.wake.wait(wait)

    def _show_presence(self) -> None:
        """A loop that prunes its own checkpoints looks for this lock, and then leaves them to be grafted."""
        if not self._is_present and self._work.residual_source:
            with suppress(OSError):
                self._presence.enter_context(lock_in(self._work.root, WATCH_LOCK + uuid.uuid4().hex, self._work.root))
                self._is_present = True

    def _wait(self, training: bool) -> float | None:
        """How long to sleep, or None if it is time to end."""
        settings, now = self._work.settings, time.monotonic()
        soon = max(self._next_look - now, 0)
        if training:
            return min(soon, settings.poll_seconds, _BESIDE_TRAINER_SECONDS)
        if self._running or soon < math.inf:
            return min(soon, settings.poll_seconds)
        idle_left = (settings.idle_limit_seconds or math.inf) - (now - self._last_news)
        if self._mode != "watch":
            return None
        if idle_left > 0:
            retry = min((when - now for when in self._not_before.values() if when > now), default=math.inf)
            return min(settings.poll_seconds if self._work.root.exists() else _ROOT_SECONDS, idle_left, retry)
        log.info("nothing new for %g s, so the watch ends", settings.idle_limit_seconds)
        self._mode = "once"  # One more look: a graft that waited for the trainer's sake may now go ahead.
        return 0

    def _collect(self) -> None:
        for name, (step, key) in list(self._running.items()):
            if not step.done:
                continue
            del self._running[name]
            self._work.grafting.active.discard(name)
            self._work.uploading.active.discard(name)
            if name == _CLEANING:
                self._collect_cleaning(step)
            elif step.error is None:
                self.failures.pop(name, None)
                self._looked_at.add(name)
                self._last_news = time.monotonic()
            elif isinstance(step.error, BusyError):
                self._not_before[name, key] = time.monotonic() + _BUSY_SECONDS
            else:
                self.failures[name] = str(step.error) or repr(step.error)
                self._not_before[name, key] = self._next_try(name, step.error)

    def _next_try(self, name: str, error: BaseException) -> float:
        settings = self._work.settings
        if isinstance(error, DamagedOutputError):
            self._damage[name] += 1
            return 0 if self._damage[name] <= max(settings.retries, 1) else math.inf
        if isinstance(error, TransientError) and (self._mode == "watch" or self._work.trainer_needs):
            return time.monotonic() + max(settings.retry_cooldown_seconds, _BUSY_SECONDS)
        return math.inf

    def _collect_cleaning(self, step: Background) -> None:
        if step.error is not None:
            self.cleanup_failures[_CLEANING] = str(step.error) or repr(step.error)
            self._not_before[_CLEANING, ""] = self._next_try(_CLEANING, step.error)
            return
        cleaned: Cleaned = step.result
        self.cleanup_failures.pop(_CLEANING, None)
        self.cleanup_failures |= cleaned.failures
        self._damage.update(cleaned.failures.keys())
        for name in cleaned.freed:
            self.cleanup_failures.pop(name, None)
        if cleaned.busy:
            self._not_before[_CLEANING, ""] = time.monotonic() + _BUSY_SECONDS

    @property
    def _awaiting_redo(self) -> set[str]:
        """Their present grafts are about to be replaced, so nothing is built on them."""
        return set() if self._work.settings.skip_done else self.awaited - self._looked_at

    def _is_unsettled(self, status: CheckpointStatus) -> bool:
        """Its graft may yet be replaced."""
        is_checked = not (status.awaits_read_back and self._work.residual_source)
        is_outdated = self._work.redo_final and status.outdated and status.name not in self.failures
        return status.name in self._awaiting_redo or not is_checked or bool(is_outdated)

    def _is_due(self, name: str, key: str) -> bool:
        wait = self._not_before.get((name, key), 0) - time.monotonic()
        has_failed = name in self.failures or name in self.cleanup_failures
        if wait > 0 and not has_failed:
            self._look_again_in(wait)
        # When training has ended, the last try does not wait for the cooldown.
        is_draining = self._mode != "watch" and not self._work.trainer_needs
        return wait <= 0 or (has_failed and is_draining and wait < math.inf)

    def _start_grafts(self, statuses: list[CheckpointStatus]) -> None:
        work, spec = self._work, self._work.spec()
        for status in statuses:
            redo = replace(work.redo, done=False) if status.name in self._looked_at else work.redo
            if spec is None or not redo.wants(status):
                continue
            self.awaited.add(status.name)
            if {status.name, upload_of(status)} & self._running.keys() or work.grafting.are_taken:
                continue
            key = spec.key(status.fingerprint)
            if (
                self._is_due(status.name, key)
                and self._is_stable(status)
                and self._is_free(status.name)
                and self._has_room(status, statuses)
            ):
                if reason := status.outdated or status.detail:
                    log.info("%s is grafted again: %s", status.name, reason)
                if self._damage[status.name] <= max(work.settings.retries, 1):
                    self.cleanup_failures.pop(status.name, None)
                work.grafting.active.add(status.name)
                self._running[status.name] = Background(partial(self._steps.graft, status.checkpoint), work.wake), key

    def _start_read_backs(self, statuses: list[CheckpointStatus]) -> None:
        """Of grafts whose maker was killed before it read them back, or never did."""
        work, spec = self._work, self._work.spec()
        for status in (each for each in statuses if each.awaits_read_back and each.name not in self._awaiting_redo):
            if spec is None or {self._reading_back, status.name} & self._running.keys():
                continue
            key = spec.key(status.fingerprint)
            if self._is_due(status.name, key) and self._is_free(status.name):
                self._reading_back = status.name
                verify = partial(self._steps.verify or work.verify, status.checkpoint)
                self._running[status.name] = Background(verify, work.wake), key

    def _start_scoring(self, statuses: list[CheckpointStatus]) -> None:
        """One at a time, since each holds a whole model."""
        work = self._work
        if work.suite is None or any(key == _SCORING for _, key in self._running.values()):
            return
        for status in (each for each in statuses if each.awaits_scores and each.name not in self._running):
            name = status.name
            failed_otherwise = name in self.failures and (name, _SCORING) not in self._not_before
            if not (self._is_unsettled(status) or failed_otherwise) and self._is_due(name, _SCORING):
                self.awaited.add(name)
                self._running[name] = Background(partial(self._steps.evaluate, status.checkpoint), work.wake), _SCORING
                return

    def _start_audit(self) -> None:
        """Once. What it finds missing is then sent like anything else."""
        is_wanted = self._work.publishing.destinations and AUDITING not in {*self._running, *self._looked_at}
        if is_wanted and self._is_due(AUDITING, ""):
            self._running[AUDITING] = Background(self._work.audit_receipts, self._work.wake), ""

    def _start_backup(self, statuses: list[CheckpointStatus]) -> None:
        """Always of the newest, so that a slow link skips checkpoints and never falls further behind."""
        work = self._work
        if not work.publishing.backup or {BACKING_UP, BACKING_UP_UNDO} & self._running.keys():
            return
        uploads, resume = Uploads(work.root), resume_in(Markers(work.root), [status.checkpoint for status in statuses])
        records = " ".join(each.undo.name for each in uploads.undo_to_back_up(statuses) if each.undo)
        copies: list[tuple[str, str, Callable[[], object]]] = []
        if resume and not uploads.backed_up(resume):
            copies.append((BACKING_UP, resume.name, partial(self._steps.back_up, resume)))
        if records:
            copies.append((BACKING_UP_UNDO, records, self._steps.back_up_undo or work.back_up_undo))
        for name, key, step in copies:
            if self._is_due(name, key) and self._is_free(backup.LOCK):
                self._running[name] = Background(step, work.wake), key
                return

    def _start_publishing(self, statuses: list[CheckpointStatus], training: bool) -> None:
        work = self._work
        may_get_better = training or self._mode == "watch" or any(status.name in self._running for status in statuses)
        if not work.publishing.to or (work.publishing.grafts == "best" and may_get_better):
            return
        for status in Uploads(work.root).unpublished(statuses):
            name, key = upload_of(status), status.manifest.created if status.manifest else ""
            if status.awaits_scores or self._is_unsettled(status) or {name, status.name} & self._running.keys():
                continue
            if not work.uploading.are_taken and self._is_due(name, key) and self._is_free(grafts.LOCK):
                work.uploading.active.add(name)
                self._running[name] = Background(partial(self._steps.publish, status), work.wake), key

    def _is_stable(self, status: CheckpointStatus) -> bool:
        settings = self._work.settings
        wait = status.checkpoint.last_change + settings.stable_seconds - time.time() if settings.stable_seconds else 0
        if wait <= 0:
            return True
        self._say_once(f"{status.name} is held until its files have not changed for {settings.stable_seconds:g} s")
        if self._mode == "watch" or self._trainer or (self._mode == "once" and wait <= settings.poll_seconds):
            self._look_again_in(wait)
        return False

    def _is_free(self, lock: str) -> bool:
        """Asking first spares a failed task run for each checkpoint that another merge has in hand."""
        try:
            with suppress(OSError), lock_in(self._work.root, lock, lock):  # The task reports an OSError.
                pass
        except BusyError:
            self._say_once(f"{lock} is in the hands of another regraft process")
            self._look_again_in(_BUSY_SECONDS)
            return False
        return True

    def _has_room(self, status: CheckpointStatus, statuses: list[CheckpointStatus]) -> bool:
        """With no trainer to protect and no clean-up to hope for, the graft is tried, and says what it lacks."""
        work = self._work
        with suppress(RegraftError, OSError):
            problem = work.why_no_room(status.checkpoint)
            may_free = problem and work.retention and (self._running or self._cleanable(statuses) is not None)
            if problem and (work.trainer_needs or may_free):
                self._say_once(f"{status.name} waits: {problem}", key=f"room {status.name}", level=logging.WARNING)
                return False
        return True

    def _cleanable(self, statuses: list[CheckpointStatus]) -> set[str] | None:
        """If there is something to delete now, the checkpoints to leave alone."""
        work = self._work
        if work.retention is None or _CLEANING in self._running:
            return None
        skip = {*self._running, *self.cleanup_failures, *self._awaiting_redo}
        plan = plan_for(work.root, statuses, work.spec(), work.retention, skip)
        return skip if plan.deletions and self._is_due(_CLEANING, "") else None

    def _start_cleaning(self, statuses: list[CheckpointStatus]) -> None:
        if (skip := self._cleanable(statuses)) is not None:
            self._running[_CLEANING] = Background(partial(self._steps.clean_up, skip), self._work.wake), ""

    def _note_trainer(self, statuses: list[CheckpointStatus], training: bool) -> None:
        """Keeps `trainer_needs` up to date. A trainer that is not ours counts as running while we watch for it."""
        newest = (
            newest_complete([status.checkpoint for status in statuses]) if training or self._mode != "once" else None
        )
        quiet_limit = 0 if self._mode == "watch" else self._work.settings.idle_limit_seconds
        if newest and not training and (self._trainer or not may_be_running(newest, quiet_limit)):
            newest = None
        self._work.trainer_needs = max(newest.size if newest else 0, int(training))
        if newest and not self._trainer and (warning := rotation_warning(newest)):
            self._say_once(warning, level=logging.WARNING)

    def _note_news(self, statuses: list[CheckpointStatus]) -> None:
        outline = [
            (status.name, status.checkpoint.last_change if status.state is State.INCOMPLETE else status.fingerprint)
            for status in statuses
        ]
        if outline != self._outline:
            self._outline, self._last_news = outline, time.monotonic()

    def _look_again_in(self, seconds: float) -> None:
        self._next_look = min(self._next_look, time.monotonic() + seconds)

    def _say_once(self, message: str, key: str | None = None, level: int = logging.INFO) -> None:
        if (key or message) not in self._said:
            self._said.add(key or message)
            log.log(level, "%s", message)
