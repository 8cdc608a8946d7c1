"""Writes a graft's GGUF files, and scores them as they are served."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from regraft.evaluate.evaluator import Evaluator
from regraft.evaluate.overview import cells
from regraft.export.settings import ExportSettings
from regraft.export.writing import export_beside
from regraft.keys import key_of
from regraft.layouts.places import export_of
from regraft.process.pool import Progress
from regraft.retention.settings import RetentionSettings
from regraft.rundir.exporting import Wish, unexported, wish_for
from regraft.rundir.markers import Markers, lock_in
from regraft.rundir.scan import CheckpointStatus
from regraft.rundir.scores import Scores
from regraft.rundir.spec import GraftSpec
from regraft.rundir.tuned import relink_best
from regraft.stages.context import RunContext
from regraft.stages.stage import Action, Done, Snapshot, Stage
from regraft.weights.dtypes import SAVE_DTYPES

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
    served = evaluator.evaluate_export(name, settings, judge)
    relink_best(evaluator.root, spec)
    return served
