"""merge, tune, schedule, status and clean: the commands that work on a run's folder."""

import json
import logging
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from regraft.checkpoints.layouts.places import export_of
from regraft.cli.common.layers import file_layer, flag_layer, named_run
from regraft.cli.common.terminal import print_table
from regraft.core.errors import RegraftError
from regraft.core.formatting import counted, few, size_text
from regraft.flows.config import MergeConfig, load_merge_config, with_cleanup
from regraft.graft.undo.inputs import InputCopy, without_a_copy
from regraft.run.classify import State
from regraft.run.entering import what_else_is_in
from regraft.run.retention.plan import CleanupPlan, plan_for
from regraft.run.retention.policy import Decision
from regraft.run.scan import CheckpointStatus, scan
from regraft.run.spec import GraftSpec
from regraft.run.tuned import TunedStatus
from regraft.run.uploads import Receipt, Uploads
from regraft.stages.destinations.store import inside

log = logging.getLogger(__name__)


def _suite_key(config: MergeConfig, root: Path) -> str | None:
    """Without the evaluation's data at hand, the verdicts that are on the disk stand."""
    with suppress(RegraftError, OSError):
        return suite.verdict_key() if config.evaluate and (suite := config.suite(root)) else None
    return None


def planned_clean_up(arguments: Namespace) -> tuple[Path, GraftSpec | None, MergeConfig, CleanupPlan]:
    root = named_run(arguments.root, layers := [file_layer(arguments), flag_layer(arguments)])
    config = with_cleanup(load_merge_config(root, layers), True)
    spec = GraftSpec.offline(config.model, config.graft, _suite_key(config, root)) if config.model.grafts else None
    assert config.retention
    return root, spec, config, plan_for(root, scan(root, spec), spec, config.retention)


def _facts(status: CheckpointStatus, decision: Decision, uploads: Uploads) -> dict[str, Any]:
    return {
        "name": status.name,
        "step": status.checkpoint.step,
        "state": status.label,
        "graft": str(status.graft) if status.facts.graft.exists else None,
        "detail": status.detail,
        "bytes": decision.record.source_bytes or 0,
        "graft_bytes": status.manifest.size if status.manifest else 0,
        "undo_bytes": decision.record.undo_bytes,
        "undo": str(status.undo) if status.undo else None,
        "read_back": status.manifest is not None
        and status.state in (State.GRAFTED, State.FINAL)
        and not status.awaits_read_back,
        "would_free": decision.freed,
        "would_record": decision.record.undo_needs if decision.deletes_source and not decision.deletes_graft else 0,
        "kept_because": decision.source_stays,
        "graft_kept_because": decision.graft_stays,
        "export": _export(status),
        "published": _place(uploads.published(status)),
        "backup": _place(uploads.backed_up(status.checkpoint)),
        "scores": {name: each.value for name, each in status.scores.metrics.items()} if status.scores else {},
        "warnings": status.manifest.report.warnings if status.manifest else [],
    }


def _export(status: CheckpointStatus) -> str | None:
    return str(export_of(status.graft)) if status.export else None


def _place(receipt: Receipt | None) -> str | None:
    return inside(receipt.url, receipt.folder) if receipt else None


def _fate(decision: Decision) -> str:
    parts, record = [], decision.record
    if decision.source_stays:
        parts.append(f"stays: {decision.source_stays}")
    elif record.undo_needs and decision.deletes_source and not decision.deletes_graft:
        parts.append(f"its own files would go, for an undo record of about {size_text(record.undo_needs)}")
    elif decision.deletes_source:
        parts.append("its own files would go")
    if decision.deletes_graft:
        parts.append("its graft would go" if decision.source_stays else "its graft would go, which ends its undo")
    elif decision.graft_stays and decision.graft_stays != decision.source_stays:
        parts.append(f"graft stays: {decision.graft_stays}")
    return "; ".join(parts)


def _undo_note(status: CheckpointStatus, copies: list[InputCopy]) -> str | None:
    record = status.facts.graft.record
    if status.state is not State.FINAL or status.facts.graft.record_flaw:
        return None
    if record is None:
        return "it has no undo record, so its weights cannot be had back"
    needed = few(each.location for each in without_a_copy(record.inputs, copies).values())
    return f"its undo needs {needed}, of which ROOT has no copy. `regraft merge` takes one" if needed else None


def _tuned_facts(tuned: TunedStatus, uploads: Uploads) -> dict[str, Any]:
    return {
        "state": tuned.label,
        "detail": tuned.detail,
        **(tuned.tuning.trials[tuned.tuning.winner].mix._asdict() if tuned.tuning else {}),
        "export": _export(tuned),
        "published": _place(uploads.published(tuned)),
        "scores": {name: each.value for name, each in tuned.scores.metrics.items()} if tuned.scores else {},
    }


def _tuned_note(tuned: TunedStatus) -> str:
    mix = str(tuned.tuning.trials[tuned.tuning.winner].mix) if tuned.tuning else ""
    state = "awaits the gate" if tuned.awaits_scores else tuned.label
    return f"{tuned.name}: {'; '.join(filter(None, (state, mix, tuned.detail)))}"


def print_plan(root: Path, plan: CleanupPlan) -> None:
    rows = [["CHECKPOINT", "STATE", "SIZE", "GRAFT", "UNDO", "FREES", "CLEAN-UP"]]
    uploads, notes = Uploads(root), []
    for status, decision in plan.items:
        facts = _facts(status, decision, uploads)
        unread = "its graft has not been read back yet. `regraft merge` does that" if status.awaits_read_back else None
        undo = _undo_note(status, plan.around.input_copies)
        notes += [f"{status.name}: {note}" for note in (status.detail, unread, undo) if note]
        notes += [f"{status.name}: {key}: {facts[key]}" for key in ("export", "published", "backup") if facts[key]]
        sizes = [
            size_text(facts[key]) if facts[key] else "-" for key in ("bytes", "graft_bytes", "undo_bytes", "would_free")
        ]
        rows.append([status.name, status.label, *sizes, _fate(decision)])
    if plan.items:
        print_table(rows)
    if plan.around.tuned:
        notes.append(_tuned_note(plan.around.tuned))
    if plan.input_bytes:
        notes.append(f"clean-up would first keep a copy of the local inputs, {size_text(plan.input_bytes)}, for undo")
    for note in notes:
        print(note)
    if not plan.items and (others := what_else_is_in(root, has_checkpoints=False, has_ended=False)):
        print(others)
    count = counted(len(plan.items), "checkpoint")
    print(f"{root}: {count}; clean-up would free {size_text(plan.freed)} ({plan.freed:,} bytes)")


def status(arguments: Namespace) -> None:
    root, *_, plan = planned_clean_up(arguments)
    if arguments.json:
        uploads = Uploads(root)
        checkpoints = [_facts(status, decision, uploads) for status, decision in plan.items]
        facts = {"root": str(root), "would_free": plan.freed, "would_copy": plan.input_bytes}
        facts |= {"last_good": plan.around.last_good, "checkpoints": checkpoints}
        if plan.around.tuned:
            facts["tuned"] = _tuned_facts(plan.around.tuned, uploads)
        print(json.dumps(facts, indent=2))
    else:
        print_plan(root, plan)
