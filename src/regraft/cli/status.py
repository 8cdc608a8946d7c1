"""`regraft status`: shows each checkpoint's state and scores, the best model, and what clean-up would do."""

import json
import logging
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from regraft.cli.common.layers import file_layer, flag_layer, named_run
from regraft.cli.common.terminal import print_table
from regraft.core.errors import RegraftError
from regraft.core.formatting import counted, few, size_text
from regraft.flows.config import MergeConfig, load_merge_config, with_cleanup
from regraft.flows.stages import STAGES
from regraft.graft.undo.inputs import InputCopy, without_a_copy
from regraft.run.classify import State
from regraft.run.entering import what_else_is_in
from regraft.run.keeping import Run
from regraft.run.model import CheckpointModel, Model, TunedModel, scores_by_name
from regraft.run.retention.plan import CleanupPlan, plan_for
from regraft.run.retention.policy import Decision
from regraft.run.scan import scan
from regraft.run.scores import Scores, best_of, references_of, why_none_is_best
from regraft.run.spec import GraftSpec

log = logging.getLogger(__name__)


def _suite_key(config: MergeConfig, root: Path) -> str | None:
    """Returns the key of today's evaluation and quality gate, or None if there is none or its data cannot be read.

    With None, the stored results of the gate count as they are.
    """
    with suppress(RegraftError, OSError):
        return suite.verdict_key() if config.evaluate and (suite := config.suite(root)) else None
    return None


def planned_clean_up(arguments: Namespace) -> tuple[Path, GraftSpec | None, MergeConfig, CleanupPlan]:
    root = named_run(arguments.root, layers := [file_layer(arguments), flag_layer(arguments)])
    config = with_cleanup(load_merge_config(root, layers), True)
    spec = GraftSpec.offline(config.model, config.graft, _suite_key(config, root)) if config.model.grafts else None
    assert config.retention
    return root, spec, config, plan_for(root, scan(root, spec), spec, config.retention, config.stages())


def _facts(model: CheckpointModel, decision: Decision, run: Run) -> dict[str, Any]:
    return {
        "name": model.name,
        "step": model.checkpoint.step,
        "state": model.label,
        "graft": str(model.graft) if model.graft_facts.exists else None,
        "detail": model.detail,
        "bytes": decision.candidate.source_bytes or 0,
        "graft_bytes": model.manifest.size if model.manifest else 0,
        "undo_bytes": decision.candidate.undo_bytes,
        "undo": str(model.undo) if model.undo else None,
        "read_back": model.has_graft and not model.awaits_read_back,
        "would_free": decision.freed,
        "would_record": decision.candidate.undo_needs if decision.deletes_source and not decision.deletes_graft else 0,
        "kept_because": decision.source_stays,
        "graft_kept_because": decision.graft_stays,
        **_of_the_stages(model, run),
        "scores": {name: measure.value for name, measure in model.scores.metrics.items()} if model.scores else {},
        "warnings": model.manifest.report.warnings if model.manifest else [],
    }


def _of_the_stages(model: Model, run: Run) -> dict[str, str | None]:
    return {key: value for stage in STAGES for key, value in stage.facts(run, model).items()}


def _fate(decision: Decision) -> str:
    """Says what clean-up would do with a checkpoint and its graft."""
    parts, record = [], decision.candidate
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


def _undo_note(model: CheckpointModel, copies: list[InputCopy]) -> str | None:
    record = model.graft_facts.undo_record
    if model.state is not State.FINAL or model.graft_facts.undo_flaw:
        return None
    if record is None:
        return "it has no undo record, so its weights cannot be had back"
    needed = few(needed.location for needed in without_a_copy(record.inputs, copies).values())
    return f"its undo needs {needed}, of which ROOT has no copy. `regraft merge` takes one" if needed else None


def _tuned_facts(tuned: TunedModel, run: Run) -> dict[str, Any]:
    return {
        "state": tuned.label,
        "detail": tuned.detail,
        **(tuned.tuning.trials[tuned.tuning.winner].mix._asdict() if tuned.tuning else {}),
        **_of_the_stages(tuned, run),
        "scores": {name: measure.value for name, measure in tuned.scores.metrics.items()} if tuned.scores else {},
    }


def _tuned_note(tuned: TunedModel) -> str:
    mix = str(tuned.tuning.trials[tuned.tuning.winner].mix) if tuned.tuning else ""
    state = "awaits the gate" if tuned.awaits_scores else tuned.label
    return f"{tuned.name}: {'; '.join(filter(None, (state, mix, tuned.detail)))}"


def print_plan(root: Path, plan: CleanupPlan) -> None:
    rows = [["CHECKPOINT", "STATE", "SIZE", "GRAFT", "UNDO", "FREES", "CLEAN-UP"]]
    notes = []
    for model, decision in plan.items:
        facts = _facts(model, decision, plan.run)
        unread = "its graft has not been read back yet. `regraft merge` does that" if model.awaits_read_back else None
        undo = _undo_note(model, plan.facts.input_copies)
        notes += [f"{model.name}: {note}" for note in (model.detail, unread, undo) if note]
        notes += [f"{model.name}: {key}: {fact}" for key, fact in _of_the_stages(model, plan.run).items() if fact]
        sizes = [
            size_text(facts[key]) if facts[key] else "-" for key in ("bytes", "graft_bytes", "undo_bytes", "would_free")
        ]
        rows.append([model.name, model.label, *sizes, _fate(decision)])
    if plan.items:
        print_table(rows)
    if plan.facts.tuned:
        notes.append(_tuned_note(plan.facts.tuned))
    if plan.input_bytes:
        notes.append(f"clean-up would first keep a copy of the local inputs, {size_text(plan.input_bytes)}, for undo")
    for note in notes:
        print(note)
    if not plan.items and (others := what_else_is_in(root, has_checkpoints=False, has_ended=False)):
        print(others)
    count = counted(len(plan.items), "checkpoint")
    print(f"{root}: {count}; clean-up would free {size_text(plan.freed)} ({plan.freed:,} bytes)")


def _print_scores(root: Path, all_scores: dict[str, Scores]) -> None:
    """Prints a row for the instruct model and for each scored model, and says which is best."""
    if not (metrics := list(dict.fromkeys(name for scores in all_scores.values() for name in scores.metrics))):
        return
    instruct = references_of(root).get("instruct")
    shown = ({"instruct": instruct} if instruct else {}) | all_scores
    rows = [
        [name, *(f"{scores.metrics[metric].value:.3f}" if metric in scores.metrics else "-" for metric in metrics)]
        for name, scores in shown.items()
    ]
    print()
    print_table([["MODEL", *metrics], *rows])
    best = best_of(all_scores)
    print(f"The best model is {best}." if best else f"No model is the best. {why_none_is_best(all_scores)}.")


def status(arguments: Namespace) -> None:
    root, *_, plan = planned_clean_up(arguments)
    all_scores = scores_by_name([*(model for model, _ in plan.items), *filter(None, [plan.facts.tuned])])
    if arguments.json:
        checkpoints = [_facts(model, decision, plan.run) for model, decision in plan.items]
        facts = {"root": str(root), "would_free": plan.freed, "would_copy": plan.input_bytes}
        facts |= {"last_good": plan.facts.last_good, "best": best_of(all_scores), "checkpoints": checkpoints}
        if plan.facts.tuned:
            facts["tuned"] = _tuned_facts(plan.facts.tuned, plan.run)
        print(json.dumps(facts, indent=2))
    else:
        print_plan(root, plan)
        _print_scores(root, all_scores)
