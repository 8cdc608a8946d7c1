"""What became of each checkpoint, and whether the run may call itself a success."""

import logging
from collections import Counter
from collections.abc import Mapping

from regraft.checkpoints.checkpoint import Checkpoint
from regraft.errors import InputError, RegraftError, UnfinishedError
from regraft.merging.watcher import AUDITING, BACKING_UP, BACKING_UP_UNDO, Mode, Watcher
from regraft.merging.work import Work, upload_of
from regraft.retention.plan import plan_for
from regraft.retention.settings import RetentionSettings
from regraft.root.claim import was_set_aside
from regraft.root.classify import State
from regraft.root.journal import Journal
from regraft.root.resuming import resume_in
from regraft.root.scores import best_of
from regraft.root.survey import Entry, cards_of
from regraft.root.uploads import Uploads
from regraft.storage import tree_bytes
from regraft.wording import few, size_text

log = logging.getLogger(__name__)


def table(work: Work, entries: list[Entry], failures: Mapping[str, str]) -> list[dict[str, str]]:
    def upload(entry: Entry) -> str:
        return failures.get(upload_of(entry)) or work.published.get(entry.name, "")

    return [
        {
            "checkpoint": entry.name,
            "state": State.FAILED.value if entry.state is State.PENDING and entry.name in failures else entry.label,
            "size": size_text(entry.checkpoint.size),
            "graft size": size_text(entry.manifest.size) if entry.manifest else "",
            "graft time": f"{work.seconds[entry.name]:.1f} s" if entry.name in work.seconds else "",
            "freed": size_text(work.freed.get(entry.name, 0)),
            "note": failures.get(entry.name) or entry.detail or upload(entry),
        }
        for entry in entries
    ]


def announce_retention(work: Work) -> None:
    if work.retention is None:
        log.info("nothing will be deleted. To free space as grafts are verified: --cleanup, CLEANUP=1 or `retention`")
    else:
        log.info("clean-up is on: an older checkpoint's files go once the policy lets them and their checks pass")
        if work.retention.undo == "none":
            log.warning("with `retention.undo: none`, the weights of a cleaned-up checkpoint cannot be had back")


def conclude(work: Work, watcher: Watcher, mode: Mode, trained_here: bool = False) -> str:
    """The summary. Raises if anything failed or is unfinished."""
    entries = work.survey()
    summary = _summary(work, entries)
    log.info("%s", summary)
    _report_space(work, entries)
    if not work.redo_final and (outdated := [each.name for each in entries if each.outdated and each.undo]):
        log.info("%s is cleaned up, so its graft stays as it was made. --redo-final makes it again", few(outdated))
    failed, unfinished = _failed(work, watcher, entries, mode), []
    if work.publishing.backup and entries and not _resume(work, entries):
        unfinished.append("no checkpoint can be resumed, so there is no backup")
    for entry in entries:
        if entry.state is State.LEGACY:
            log.info("%s is legacy: %s", entry.name, entry.detail)
        if entry.state is State.FINAL and entry.detail and entry.name not in failed:
            log.warning("%s: %s", entry.name, entry.detail)
        if entry.state is State.INCOMPLETE:
            unfinished.append(f"{entry.name} is incomplete: {entry.detail}")
        elif entry.state is State.PENDING and work.donors and entry.name not in failed:
            unfinished.append(f"{entry.name} is not grafted yet")
        elif work.redo_final and entry.outdated and entry.name not in failed:
            unfinished.append(f"{entry.name} is not grafted again yet")
        elif entry.awaits_read_back and work.donors and entry.name not in failed:
            unfinished.append(f"{entry.name} is not read back yet")
        elif entry.awaits_scores and work.exam and entry.name not in failed:
            unfinished.append(f"{entry.name} is not scored yet")
    for upload in uploads_left(work, entries):
        if upload in watcher.failures:
            failed[upload] = watcher.failures[upload]
        else:
            unfinished.append(f"{upload} is still to come")
    if failed:
        lines = [problem if name in problem else f"{name}: {problem}" for name, problem in failed.items()]
        raise RegraftError("\n  ".join([f"{work.root}: {len(failed)} failed ({summary}):", *lines, *unfinished]))
    if mode == "scheduled":
        return summary
    if unfinished:
        raise UnfinishedError(f"{work.root}: {'; '.join(unfinished)}. Run the same command again later.")
    if not entries and mode == "once" and not trained_here:
        raise InputError(
            f"{work.root}: holds no checkpoint, such as checkpoint-100. Check the path, or wait for some with --watch."
        )
    return summary


def uploads_left(work: Work, entries: list[Entry]) -> list[str]:
    """By the names that they run under."""
    uploads = Uploads(work.root)
    left = [upload_of(entry) for entry in uploads.unpublished(entries)] if work.publishing.to else []
    if work.publishing.backup and (resume := _resume(work, entries)) and not uploads.backed_up(resume):
        left.append(BACKING_UP)
    if work.publishing.backup and uploads.undo_to_back_up(entries):
        left.append(BACKING_UP_UNDO)
    return left


def _resume(work: Work, entries: list[Entry]) -> Checkpoint | None:
    return resume_in(Journal(work.root), [entry.checkpoint for entry in entries])


def _failed(work: Work, watcher: Watcher, entries: list[Entry], mode: Mode) -> dict[str, str]:
    failed = watcher.cleanup_failures | {name: text for name, text in watcher.failures.items() if name == AUDITING}
    for entry in entries:
        # A fault is moot if another process has made the graft since.
        is_settled = entry.state in (State.GRAFTED, State.FINAL, State.PRUNED) and work.settings.skip_done
        is_settled &= not (entry.awaits_scores or entry.awaits_read_back or (work.redo_final and entry.outdated))
        if entry.name in watcher.failures and not (is_settled and entry.name not in work.seconds):
            failed[entry.name] = watcher.failures[entry.name]
        elif (
            entry.card
            and entry.card.gate_failures
            and work.exam
            and (mode != "scheduled" or entry.name in watcher.awaited)
        ):
            failed[entry.name] = f"its graft failed the gate, so it and its checkpoint are kept: {entry.detail}."
        elif entry.state in (State.FAILED, State.DAMAGED, State.REFUSED):
            again = " It is tried again once its inputs change, or with SKIP_DONE=0." * (entry.state is State.FAILED)
            if mode == "scheduled" and entry.name not in watcher.awaited:
                log.warning("%s is still %s: %s", entry.name, entry.state, entry.detail)
            else:
                failed[entry.name] = entry.detail + again
    accounted_for = {entry.name for entry in entries} | Journal(work.root).names("cleaned")
    for name in sorted(watcher.awaited - accounted_for):
        if not was_set_aside(work.root, name):
            failed[name] = "it vanished from the run's folder. Does the trainer rotate its checkpoints?"
    return failed


def _summary(work: Work, entries: list[Entry]) -> str:
    states = Counter("saved" if entry.state is State.PENDING and not work.donors else entry.label for entry in entries)
    verb = "exported" if work.donors and not (work.donors.residual or work.donors.instruct) else "grafted"
    listed = ", ".join(f"{count} {state}" for state, count in states.items()) or "no checkpoints"
    best = best_of(cards_of(entries))
    return (
        f"{listed}; this run {verb} {len(work.seconds)} and freed {size_text(sum(work.freed.values()))}"
        + f"; it published {len(work.published)} to {work.publishing.to}" * bool(work.published)
        + f"; the best is {best}" * bool(best)
    )


def _report_space(work: Work, entries: list[Entry]) -> None:
    if work.retention is None:
        if could_free := plan_for(work.root, entries, work.wanted(), RetentionSettings()).freed:
            log.info("nothing was deleted. `regraft clean` or --cleanup would free %s", size_text(could_free))
    elif work.retention.disk_budget and (used := tree_bytes(work.root)) > work.retention.disk_budget:
        budget = size_text(work.retention.disk_budget)
        log.warning("%s holds %s, over its budget of %s. `regraft status` says why", work.root, size_text(used), budget)
