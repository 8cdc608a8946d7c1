"""Writes a graft's GGUF files, and scores them as they are served."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from regraft.checkpoints.layouts.places import export_of
from regraft.checkpoints.weights.dtypes import SAVE_DTYPES
from regraft.core.errors import TransientError, explaining_os_errors
from regraft.core.keys import key_of
from regraft.core.process.pool import Progress
from regraft.run.context import RunContext
from regraft.run.exporting import Wish, unexported, wish_for
from regraft.run.exports import read_export, scores_name
from regraft.run.markers import Markers, lock_in
from regraft.run.retention.settings import RetentionSettings
from regraft.run.scan import CheckpointStatus
from regraft.run.scores import Scores, graft_path, write_scores
from regraft.run.spec import GraftSpec
from regraft.run.stage import Action, Done, Snapshot, Stage
from regraft.run.tuned import relink_best
from regraft.stages.evaluate.evaluator import Evaluator
from regraft.stages.evaluate.overview import cells
from regraft.stages.export.settings import ExportSettings
from regraft.stages.export.writing import export_beside

log = logging.getLogger(__name__)


class Export(Stage):
    name = "export"
    slot = "model"
    subject = "the export of {}"

    def begin(self, context: RunContext) -> None:
        if context.export or context.residual_source:
            wish_for(Markers(context.root), _wish(context))

    def look(self, snapshot: Snapshot) -> dict[str, CheckpointStatus]:
        context = snapshot.context
        due = unexported(Markers(context.root), [*snapshot.models]) if context.export and snapshot.spec else []
        return {each.name: each for each in due}

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        settings, wish = snapshot.context.export, _wish(snapshot.context)
        for name, status in self.found(snapshot).items():
            assert settings
            assert wish
            assert status.manifest
            values = status.manifest.size // SAVE_DTYPES[status.manifest.options.save_dtype].size
            writes = 0 if wish.is_written(status) else settings.peak_size(values)
            inputs, is_last = status.facts.graft.written_ns, settings.grafts == "best"
            yield Action(self, name, status, inputs, name, last=is_last, writes=writes, spares=snapshot.trainer_needs)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done:
        status, settings, wish = action.status, context.export, _wish(context)
        assert status
        assert settings
        assert wish
        if action.writes:
            context.pool.call(action.name, partial(_write, context.root, action.name, status.graft, settings))
        served: dict[str, Scores] = {}
        if evaluator := context.evaluator:
            call = partial(_score, evaluator, action.name, settings, wish.judge, context.read_spec())
            served = context.pool.call(action.name, call)
        for kind, scores in served.items():
            shown = "; ".join(f"{metric}: {text}" for metric, text in cells(scores).items())
            log.info("%s as %s is scored. %s", action.name, kind, shown)
            if scores.gate_failures:
                log.warning("%s failed the gate as %s: %s", action.name, kind, "; ".join(scores.gate_failures))
        folder = export_of(status.graft)
        payload = {"folder": str(folder), "types": settings.quantize}
        return Done(f"{action.name} is exported as {', '.join(settings.quantize)}: {folder}", "graft.exported", payload)

    def holds_from_clean_up(self, retention: RetentionSettings) -> bool:
        return not retention.allow_gated

    def finish(self, snapshot: Snapshot) -> None:
        for status in snapshot.models:
            if status.facts.graft.export and not status.export:
                log.warning("%s is damaged, or of an earlier graft: do not serve it", export_of(status.graft))


def _wish(context: RunContext) -> Wish | None:
    if (settings := context.export) is None:
        return None
    judge = key_of([context.suite_key, settings.gate]) if context.suite_key else ""
    return Wish(settings.grafts, "+".join(sorted(settings.quantize)), judge)


def _write(root: Path, name: str, graft: Path, settings: ExportSettings) -> None:
    with lock_in(root, name, graft):
        export_beside(graft, name, settings)


def _score(
    evaluator: Evaluator, name: str, settings: ExportSettings, judge: str, spec: GraftSpec | None
) -> dict[str, Scores]:
    graft, served = graft_path(evaluator.root, name), {}
    with explaining_os_errors(graft):
        export = read_export(graft)
        if export is None or not export.is_whole:
            raise TransientError(f"{export_of(graft)}: changed before it was scored. Is something writing it?")
        for kind, file in export.manifest.types.items():
            path, stored_as = export_of(graft) / file, scores_name(name, kind)
            scores = evaluator.evaluate_gguf(path, settings.installation, graft, stored_as, export.hash_of(kind))
            if scores.gate_failures and not settings.gate:
                log.warning(
                    "as %s, %s would fail the gate (export.gate): %s", kind, name, "; ".join(scores.gate_failures)
                )
                scores.gate_failures = []
            scores.judged_with = judge
            write_scores(evaluator.root, stored_as, scores)
            served[kind] = scores
    relink_best(evaluator.root, spec)
    return served
