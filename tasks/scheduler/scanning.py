"""Reads ROOT into snapshots. The cost for each finished action does not grow with the size of the run."""

import logging
import math
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.discovery import newest_complete
from regraft.checkpoints.layouts.places import is_apart, trainers_folder
from regraft.core.errors import InputError, TransientError, explaining_os_errors
from regraft.run.claim import was_set_aside
from regraft.run.classify import State
from regraft.run.context import RunContext
from regraft.run.entering import SavesBelowError, only_run_below, what_else_is_in
from regraft.run.locks import WATCH_LOCK, lock_in
from regraft.run.marks import Marks
from regraft.run.scan import scan, scan_one
from regraft.run.stage import Snapshot, room_in, stages_of
from regraft.run.tuned import scan_tuned
from regraft.tasks.scheduler.graph import Graph
from regraft.tasks.scheduler.other_trainer import (
    may_be_running,
    rotation_warning,
    sign_of_life,
    why_grafts_would_be_lost,
)

_SECONDS_A_CHECKPOINT = 0.02  # The pause between full scans, for each checkpoint. Scans then take 3% of the time.
_ROOT_SECONDS = 0.1  # The pause between looks for a ROOT that does not exist yet.
_BESIDE_TRAINER_SECONDS = 2.0

log = logging.getLogger(__name__)


def uploads_left(context: RunContext) -> list[str]:
    """Returns a description of each upload of a model, to publish or to back up, that is not done.

    It works however the run has ended, even if the input models were never found.
    """
    spec = context.read_spec()
    statuses = scan(context.root, spec)
    tuned = scan_tuned(context.root, statuses, spec)
    snapshot = Snapshot(context, spec, {status.name: status for status in statuses}, tuned=tuned)
    uploading = [stage for stage in stages_of(context) if stage.slot == "network"]
    snapshot = replace(snapshot, found={stage.name: stage.look(snapshot) for stage in uploading})
    return [action.subject for stage in uploading for action in stage.todo(snapshot) if action.model]


class Scanner(ExitStack):
    """Reads all of ROOT now and then, and in between only the checkpoints on which an action has ended."""

    def __init__(self, context: RunContext, graph: Graph, is_training: Callable[[], bool]) -> None:
        super().__init__()
        self._context, self._graph, self._is_training = context, graph, is_training
        self._snapshot = Snapshot(context)
        self._has_begun, self._watches = False, context.mode == "watch"
        self._scanned, self._last_news = -math.inf, time.monotonic()
        self._outline: object = None
        self._said: set[str] = set()
        self._started_ns, self._trainer_rotates = time.time_ns(), False
        self._folders, self._has_lock = set[Path](), False  # The folders of the run that have been seen.

    def look(self, changed: Collection[str] = (), *, whole: bool = False) -> Snapshot:
        is_training = self._is_training()  # Asked first, so that the scan sees the trainer's last save.
        with explaining_os_errors(self._context.root):
            if whole or time.monotonic() >= self._scanned + self._gap or not self._read_again(changed):
                self._read_all()
            needs = self._trainer_needs(is_training)
            if (
                len({folder.stat().st_dev for folder in self._folders}) > 1
            ):  # Grafts are on another disk than the trainer's.
                needs = min(needs, 1)
            room = room_in(self._context, bool(needs))
        yielding = self._context.pool.beside_trainer
        (yielding.set if needs else yielding.clear)()
        snapshot = replace(self._snapshot, is_watching=is_training or self._watches, trainer_needs=needs, room=room)
        if self._trainer_rotates and (is_training or self._context.training_failed.is_set()):
            # Until the trainer has finished, no checkpoint is stable enough to hold a graft. Backups go on.
            waiting = self._context.merge.model_copy(update={"stable_seconds": math.inf})
            return replace(snapshot, context=replace(self._context, merge=waiting))
        return snapshot

    @property
    def is_watching(self) -> bool:
        return self._watches or self._is_training()

    @property
    def seconds_to_next_look(self) -> float:
        settings, now = self._context.merge, time.monotonic()
        poll = min(settings.poll_seconds, _BESIDE_TRAINER_SECONDS if self._is_training() else math.inf)
        poll = poll if self._has_begun else _ROOT_SECONDS
        due = self._scanned + (max(self._gap, poll) if self._snapshot.is_whole else self._gap)
        return max(min(due, self._idle_at if self._watches and self._idle_at > now else math.inf) - now, 0)

    def note_news(self) -> None:
        self._last_news = time.monotonic()

    def end_watch_if_idle(self) -> bool:
        """Ends `--watch` if nothing new has appeared for `merge.idle_limit_seconds`, and returns whether it did.

        Call it only while no action is running.
        """
        if not self._watches or time.monotonic() < self._idle_at:
            return False
        root, limit, newest = self._context.root, self._context.merge.idle_limit_seconds, _newest(self._snapshot)
        if not (newest and newest.is_end_of_run) and (sign := sign_of_life(trainers_folder(root))):
            self.say_once(f"nothing new for {limit:g} s, but the trainer is alive ({sign}), so the watch goes on")
            self.note_news()
            return False
        log.info("nothing new for %g s, so the watch ends", limit)
        self._watches = False
        return True

    def say_once(self, message: str, key: str | None = None, level: int = logging.INFO) -> None:
        if (key or message) not in self._said:
            self._said.add(key or message)
            log.log(level, "%s", message)

    @property
    def _gap(self) -> float:
        return len(self._snapshot.checkpoints) * _SECONDS_A_CHECKPOINT

    @property
    def _idle_at(self) -> float:
        return self._last_news + (self._context.merge.idle_limit_seconds or math.inf)

    def _read_again(self, names: Collection[str]) -> bool:
        """Reads only the named checkpoints again. Returns False if a full scan is needed."""
        before, fresh = self._snapshot, {}
        try:
            for name in names:
                status, marks = before.checkpoints[name], Marks(self._context.root, name)
                if status.state is State.UNREADABLE:
                    return False
                fresh[name] = scan_one(
                    status.checkpoint.reload(), marks, before.spec, has_later_step=status.has_later_step
                )
        except (KeyError, OSError):
            return False
        found = {stage: dict(values) for stage, values in before.found.items()}
        for values, name in product(found.values(), names):
            values.pop(name, None)
        self._snapshot = replace(before, checkpoints={**before.checkpoints, **fresh}, found=found, is_whole=False)
        return True

    def _read_all(self) -> None:
        context, root, before = self._context, self._context.root, self._snapshot
        source = trainers_folder(root)
        if gone_folder := next((folder for folder in self._folders if not folder.is_dir()), None):
            raise TransientError(f"{gone_folder}: is no longer there. Is its disk still mounted?")
        self._folders = {folder for folder in (root, source) if folder.is_dir()}
        self._begin(source)
        spec = context.read_spec()
        checkpoints = {status.name: status for status in scan(root, spec)}
        tuned = scan_tuned(root, [*checkpoints.values()], spec)
        due = {name for name, model in checkpoints.items() if context.redo.wants(model) or model.awaits_scores}
        if tuned and tuned.awaits_scores:
            due.add(tuned.name)
        awaited, known = before.awaited | (due if spec else set()), {**before.vanished, **before.checkpoints}
        if gone := awaited & known.keys() - checkpoints.keys():
            gone -= Marks(root).names("cleaned")
        vanished = {name: known[name] for name in sorted(gone) if not was_set_aside(root, name)}
        snapshot = Snapshot(context, spec, checkpoints, {}, awaited, vanished, tuned=tuned, saves_in=source)
        found, newest = {stage.name: stage.look(snapshot) for stage in self._graph}, _newest(snapshot)
        if newest and spec and context.tends_checkpoints and not is_apart(root):
            self._guard_against_rotation(newest, any(map(context.redo.wants, checkpoints.values())))
        has_ended = newest.is_end_of_run if newest else None
        others = what_else_is_in(source, has_checkpoints=bool(checkpoints), has_ended=bool(has_ended))
        self._snapshot = replace(snapshot, found=found, is_short_of_last_step=has_ended is False, passed_over=others)
        self._scanned = time.monotonic()
        outline = [
            (name, status.checkpoint.last_change if status.state is State.INCOMPLETE else status.fingerprint)
            for name, status in checkpoints.items()
        ]
        if outline != self._outline:
            self._outline, self._last_news = outline, self._scanned
        if self._watches and not checkpoints:
            if below := only_run_below(source):
                raise SavesBelowError(f"{source}: its checkpoints are in {below}. Watch that folder.")
            if others:
                self.say_once(others, level=logging.WARNING)
            what = f"a checkpoint in {source}" if source in self._folders else f"{source}, which is not there"
            limit = context.merge.idle_limit_seconds
            self.say_once(f"waiting for {what}" + (f", for up to {limit:g} s" if limit else ""))

    def _guard_against_rotation(self, newest: Checkpoint, has_grafts_to_make: bool) -> None:
        """Raises if grafts would be written into checkpoint folders that the trainer is going to delete.

        If regraft started that trainer, it does not raise: grafting waits until training has finished.
        """
        context, why = self._context, why_grafts_would_be_lost(newest)
        if context.mode == "training":
            # An older checkpoint shows the settings of an earlier start, which the user may have corrected since.
            self._trainer_rotates = why is not None and newest.written_ns >= self._started_ns
            if self._trainer_rotates:
                self.say_once(f"{why} Until training has finished, nothing is grafted.", level=logging.ERROR)
        elif why and (self._watches or has_grafts_to_make):
            is_recent = may_be_running(newest, context.merge.idle_limit_seconds)
            if self._watches or is_recent or sign_of_life(context.root):
                raise InputError(why)

    def _begin(self, source: Path) -> None:
        # A loop that prunes its own checkpoints looks for this lock. With --out, only such a loop's ROOT gets it.
        is_ours = source == self._context.root or (source / ".regraft").is_dir()
        if self._context.residual_source and source in self._folders and is_ours and not self._has_lock:
            self._has_lock = True
            with suppress(OSError):
                self.enter_context(lock_in(source, WATCH_LOCK + uuid.uuid4().hex, source))
        if self._has_begun or not self._folders:
            return
        for stage in self._graph:
            stage.begin(self._context)
        self._has_begun = True

    def _trainer_needs(self, is_training: bool) -> int:
        """Returns the bytes to leave free for the trainer's next checkpoint, or 0 if no trainer is running.

        With `--watch`, a trainer that regraft did not start counts as running until it has saved its last step.
        """
        if is_training:
            return max(newest.size if (newest := _newest(self._snapshot)) else 0, 1)
        newest = _newest(self._snapshot) if self._watches or self._context.mode == "scheduled" else None
        if not newest or not may_be_running(newest, 0 if self._watches else self._context.merge.idle_limit_seconds):
            return 0
        if not is_apart(self._context.root) and (warning := rotation_warning(newest)):
            self.say_once(warning, level=logging.WARNING)
        return newest.size


def _newest(snapshot: Snapshot) -> Checkpoint | None:
    return newest_complete([status.checkpoint for status in snapshot.checkpoints.values()])
