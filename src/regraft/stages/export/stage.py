"""The stage that writes a graft's GGUF files, and scores them as they are served."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from regraft.checkpoints.layouts.places import variants_of
from regraft.checkpoints.weights.dtypes import SAVE_DTYPES
from regraft.core import hub
from regraft.core.errors import TransientError, explaining_os_errors
from regraft.core.findings import Finding
from regraft.core.keys import key_of
from regraft.core.process.pool import Progress
from regraft.run.context import RunContext
from regraft.run.keeping import Run
from regraft.run.locks import lock_in
from regraft.run.model import Model
from regraft.run.record import RUN, Entry, store_entry
from regraft.run.scores import Scores, graft_path, write_scores
from regraft.run.spec import GraftSpec
from regraft.run.stage import Action, DiskNeed, Done, Outlook, Section, Snapshot, Stage
from regraft.run.tuned import chosen_model, relink_best
from regraft.run.variants import read_variants, scores_name
from regraft.stages.evaluate.evaluator import Evaluator
from regraft.stages.evaluate.overview import scores_text
from regraft.stages.evaluate.stage import evaluator_of
from regraft.stages.evaluate.suite import EvalSuite
from regraft.stages.export.programs import Converter
from regraft.stages.export.settings import ExportSettings
from regraft.stages.export.writing import export_beside

log = logging.getLogger(__name__)


class ExpectedExport(Entry):
    """The entry in the run's record that says which GGUF files are to be written.

    It is stored so that every command, whatever its settings, keeps the models that are not exported yet.
    """

    key_in_record = "export"

    grafts: str = "all"
    types: list[str] = []  # Empty if nothing is to be exported.
    judged_with: str = ""  # A key of the evaluation and the gate. Empty if nothing is scored.

    @classmethod
    def of(cls, context: RunContext) -> "ExpectedExport":
        if (settings := context.settings(ExportSettings)) is None:
            return cls()
        judged_with = key_of([context.gate_key, settings.gate]) if context.gate_key else ""
        return cls(grafts=settings.grafts, types=sorted(settings.quantize), judged_with=judged_with)

    def is_written(self, model: Model) -> bool:
        return model.variants is not None and {*model.variants.manifest.types} == {*self.types}

    def is_done(self, model: Model) -> bool:
        """True if the model's GGUF files are written and, if grafts are scored, checked by today's quality gate."""
        if not (model.variants and self.is_written(model)):
            return False
        verdicts = (model.variants.scores.get(kind) for kind in self.types)
        return not self.judged_with or all(scores and scores.judged_with == self.judged_with for scores in verdicts)


class Export(Stage):
    name = "export"
    section = Section(
        "export",
        ExportSettings,
        "If present, write GGUF files beside each graft. Where grafts are scored, these are too.",
    )
    slot = "model"
    subject = "the export of {}"
    waiver = "allow_gated"

    def check_settings(self, context: RunContext) -> None:
        if settings := context.settings(ExportSettings):
            Converter(settings).check(serves=context.settings(EvalSuite) is not None)

    def check(self, context: RunContext, outlook: Outlook) -> Iterator[Finding]:
        if (settings := context.settings(ExportSettings)) is None:
            return
        if named := context.model.instruct or context.model.base:
            Converter(settings).check_model(hub.locate(named, weights=False))
            yield Finding("ok", "export", f"llama.cpp knows {named}, and {', '.join(settings.quantize)}.")
        else:
            message = "with no model.base, only the first export shows whether llama.cpp knows the model."
            yield Finding("warning", "export", message)

    def disk_need(self, context: RunContext, parameters: int) -> DiskNeed:
        if (settings := context.settings(ExportSettings)) is None:
            return DiskNeed()
        size = settings.size(parameters)
        need = DiskNeed("an export", scratch=settings.peak_size(parameters) - size)
        return need._replace(each_graft=size) if settings.grafts == "all" else need._replace(once=size)

    def begin(self, context: RunContext) -> None:
        if context.settings(ExportSettings) or context.residual_source:
            store_entry(context.root, RUN, ExpectedExport.of(context))

    def look(self, snapshot: Snapshot) -> dict[str, Model]:
        is_on = snapshot.context.settings(ExportSettings) and snapshot.spec
        return {model.name: model for model in _unexported(snapshot.run)} if is_on else {}

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        settings = snapshot.context.settings(ExportSettings)
        for name, model in self.found(snapshot).items():
            assert settings
            assert model.manifest
            values = model.manifest.size // SAVE_DTYPES[model.manifest.options.save_dtype].size
            writes = 0 if ExpectedExport.of(snapshot.context).is_written(model) else settings.peak_size(values)
            inputs, is_last = model.graft_facts.written_ns, settings.grafts == "best"
            yield Action(self, name, model, inputs, name, last=is_last, writes=writes, spares=snapshot.trainer_needs)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done:
        model, settings = action.model, context.settings(ExportSettings)
        assert model
        assert settings
        if action.writes:
            context.pool.call(action.name, partial(_write, context.root, action.name, model.graft, settings))
        served: dict[str, Scores] = {}
        if evaluator := evaluator_of(context):
            judged_with = ExpectedExport.of(context).judged_with
            call = partial(_score, evaluator, action.name, settings, judged_with, context.read_spec())
            served = context.pool.call(action.name, call)
        for kind, scores in served.items():
            log.info("%s as %s is scored. %s", action.name, kind, scores_text(scores))
            if scores.gate_failures:
                log.warning("%s failed the gate as %s: %s", action.name, kind, "; ".join(scores.gate_failures))
        folder = variants_of(model.graft)
        payload = {"folder": str(folder), "types": settings.quantize}
        return Done(f"{action.name} is exported as {', '.join(settings.quantize)}: {folder}", "graft.exported", payload)

    def finish(self, snapshot: Snapshot) -> None:
        for model in snapshot.models:
            if model.graft_facts.variants and not model.variants:
                log.warning("%s is damaged, or of an earlier graft: do not serve it", variants_of(model.graft))

    def holds(self, run: Run) -> dict[str, str]:
        return {model.name: "an export is still to come" for model in _unexported(run)}

    def facts(self, run: Run, model: Model) -> dict[str, str | None]:
        return {"export": str(variants_of(model.graft)) if model.variants else None}


def _unexported(run: Run) -> list[Model]:
    """Returns the models whose GGUF files are still to be written or scored.

    They include models that still await the quality gate, and those whose GGUF files failed a gate with other settings
    than today's.
    """
    if not (expected := run.record.get(ExpectedExport)).types:
        return []
    best = chosen_model(run.models)
    return [
        model
        for model in run.models
        if model.has_graft
        and not _has_failed_by_itself(model)
        and (expected.grafts == "all" or model is best or model.failed_the_gate)
        and not expected.is_done(model)
    ]


def _has_failed_by_itself(model: Model) -> bool:
    """True if the graft itself was judged not good enough, and not only one of its GGUF files."""
    of_its_files = len(model.variants.gate_failures) if model.variants else 0
    return model.scores is not None and len(model.scores.gate_failures) > of_its_files


def _write(root: Path, name: str, graft: Path, settings: ExportSettings) -> None:
    with lock_in(root, name, graft):
        export_beside(graft, name, settings)


def _score(
    evaluator: Evaluator, name: str, settings: ExportSettings, judged_with: str, spec: GraftSpec | None
) -> dict[str, Scores]:
    """Scores and judges each GGUF file of a model. Returns the scores by type."""
    root, served = evaluator.root, {}
    with explaining_os_errors(graft := graft_path(root, name)):
        variants = read_variants(graft)
        if variants is None or not variants.is_whole:
            raise TransientError(f"{variants_of(graft)}: changed before it was scored. Is something writing it?")
        for kind, file in variants.manifest.types.items():
            path, stored_as = variants_of(graft) / file, scores_name(name, kind)
            scores = evaluator.evaluate_gguf(path, settings.installation, graft, stored_as, variants.hash_of(kind))
            if scores.gate_failures and not settings.gate:
                failures = "; ".join(scores.gate_failures)
                log.warning("as %s, %s would fail the gate (export.gate): %s", kind, name, failures)
                scores.gate_failures = []
            scores.judged_with = judged_with
            write_scores(root, stored_as, scores)
            served[kind] = scores
        relink_best(root, spec)
    return served
