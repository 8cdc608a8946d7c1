"""What became of each checkpoint, and whether the run may call itself a success."""

import logging
from collections import Counter
from collections.abc import Mapping

from regraft.errors import InputError, RegraftError, UnfinishedError
from regraft.formatting import few, size_text
from regraft.layouts.checkpoint import Checkpoint
from regraft.merging.watcher import AUDITING, BACKING_UP, BACKING_UP_UNDO, Mode, Watcher
from regraft.merging.work import Work, upload_of
from regraft.retention.plan import plan_for
from regraft.retention.settings import RetentionSettings
from regraft.rundir.claim import was_set_aside
from regraft.rundir.classify import State
from regraft.rundir.markers import Markers
from regraft.rundir.resuming import resume_in
from regraft.rundir.scan import CheckpointStatus, scores_by_name
from regraft.rundir.scores import best_of
from regraft.rundir.uploads import Uploads
from regraft.storage import tree_bytes

log = logging.getLogger(__name__)


def table(work: Work, statuses: list[CheckpointStatus], failures: Mapping[str, str]) -> list[dict[str, str]]:
    def upload(status: CheckpointStatus) -> str:
        return failures.get(upload_of(status)) or work.published.get(status.name, "")

    return [
        {
            "checkpoint": status.name,
            "state": State.FAILED.value if status.state is State.PENDING and status.name in failures else status.label,
            "size": size_text(status.checkpoint.size),
            "graft size": size_text(status.manifest.size) if status.manifest else "",
            "graft time": f"{work.seconds[status.name]:.1f} s" if status.name in work.seconds else "",
            "freed": size_text(work.freed.get(status.name, 0)),
            "note": failures.get(status.name) or status.detail or upload(status),
        }
        for status in statuses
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
    statuses = work.scan()
    summary = _summary(work, statuses)
    log.info("%s", summary)
    _report_space(work, statuses)
    if not work.redo_final and (outdated := [each.name for each in statuses if each.outdated and each.undo]):
        log.info("%s is cleaned up, so its graft stays as it was made. --redo-final makes it again", few(outdated))
    failed, unfinished = _failed(work, watcher, statuses, mode), []
    if work.publishing.backup and statuses and not _resume(work, statuses):
        unfinished.append("no checkpoint can be resumed, so there is no backup")
    for status in statuses:
        if status.state is State.LEGACY:
            log.info("%s is legacy: %s", status.name, status.detail)
        if status.state is State.FINAL and status.detail and status.name not in failed:
            log.warning("%s: %s", status.name, status.detail)
        if status.state is State.INCOMPLETE:
            unfinished.append(f"{status.name} is incomplete: {status.detail}")
        elif status.state is State.PENDING and work.residual_source and status.name not in failed:
            unfinished.append(f"{status.name} is not grafted yet")
        elif work.redo_final and status.outdated and status.name not in failed:
            unfinished.append(f"{status.name} is not grafted again yet")
        elif status.awaits_read_back and work.residual_source and status.name not in failed:
            unfinished.append(f"{status.name} is not read back yet")
        elif status.awaits_scores and work.suite and status.name not in failed:
            unfinished.append(f"{status.name} is not scored yet")
    for upload in uploads_left(work, statuses):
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
    if not statuses and mode == "once" and not trained_here:
        raise InputError(
            f"{work.root}: holds no checkpoint, such as checkpoint-100. Check the path, or wait for some with --watch."
        )
    return summary


def uploads_left(work: Work, statuses: list[CheckpointStatus]) -> list[str]:
    """By the names that they run under."""
    uploads = Uploads(work.root)
    left = [upload_of(status) for status in uploads.unpublished(statuses)] if work.publishing.to else []
    if work.publishing.backup and (resume := _resume(work, statuses)) and not uploads.backed_up(resume):
        left.append(BACKING_UP)
    if work.publishing.backup and uploads.undo_to_back_up(statuses):
        left.append(BACKING_UP_UNDO)
    return left


def _resume(work: Work, statuses: list[CheckpointStatus]) -> Checkpoint | None:
    return resume_in(Markers(work.root), [status.checkpoint for status in statuses])


def _failed(work: Work, watcher: Watcher, statuses: list[CheckpointStatus], mode: Mode) -> dict[str, str]:
    failed = watcher.cleanup_failures | {name: text for name, text in watcher.failures.items() if name == AUDITING}
    for status in statuses:
        # A fault is moot if another process has made the graft since.
        is_settled = status.state in (State.GRAFTED, State.FINAL, State.PRUNED) and work.settings.skip_done
        is_settled &= not (status.awaits_scores or status.awaits_read_back or (work.redo_final and status.outdated))
        if status.name in watcher.failures and not (is_settled and status.name not in work.seconds):
            failed[status.name] = watcher.failures[status.name]
        elif (
            status.scores
            and status.scores.gate_failures
            and work.suite
            and (mode != "scheduled" or status.name in watcher.awaited)
        ):
            failed[status.name] = f"its graft failed the gate, so it and its checkpoint are kept: {status.detail}."
        elif status.state in (State.FAILED, State.DAMAGED, State.REFUSED):
            again = " It is tried again once its inputs change, or with SKIP_DONE=0." * (status.state is State.FAILED)
            if mode == "scheduled" and status.name not in watcher.awaited:
                log.warning("%s is still %s: %s", status.name, status.state, status.detail)
            else:
                failed[status.name] = status.detail + again
    accounted_for = {status.name for status in statuses} | Markers(work.root).names("cleaned")
    for name in sorted(watcher.awaited - accounted_for):
        if not was_set_aside(work.root, name):
            failed[name] = "it vanished from the run's folder. Does the trainer rotate its checkpoints?"
    return failed


def _summary(work: Work, statuses: list[CheckpointStatus]) -> str:
    states = Counter(
        "saved" if status.state is State.PENDING and not work.residual_source else status.label for status in statuses
    )
    verb = (
        "exported"
        if work.residual_source and not (work.residual_source.residual or work.residual_source.instruct)
        else "grafted"
    )
    listed = ", ".join(f"{count} {state}" for state, count in states.items()) or "no checkpoints"
    best = best_of(scores_by_name(statuses))
    return (
        f"{listed}; this run {verb} {len(work.seconds)} and freed {size_text(sum(work.freed.values()))}"
        + f"; it published {len(work.published)} to {work.publishing.to}" * bool(work.published)
        + f"; the best is {best}" * bool(best)
    )


def _report_space(work: Work, statuses: list[CheckpointStatus]) -> None:
    if work.retention is None:
        if could_free := plan_for(work.root, statuses, work.spec(), RetentionSettings()).freed:
            log.info("nothing was deleted. `regraft clean` or --cleanup would free %s", size_text(could_free))
    elif work.retention.disk_budget and (used := tree_bytes(work.root)) > work.retention.disk_budget:
        budget = size_text(work.retention.disk_budget)
        log.warning("%s holds %s, over its budget of %s. `regraft status` says why", work.root, size_text(used), budget)
