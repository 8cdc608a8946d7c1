"""Scores a run's grafts and reference models, stores the scores, and applies the quality gate.

It runs in a child process.
"""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from regraft.checkpoints.layouts.registry import open_model
from regraft.core.errors import RegraftError, explaining_os_errors
from regraft.core.keys import Key, fits
from regraft.graft.manifest import read_manifest
from regraft.graft.options import GraftOptions
from regraft.graft.plan import Plan, plan_graft
from regraft.graft.sources import ResidualSource
from regraft.graft.undo.cleaned import locate_checkpoint
from regraft.inference.llama_cpp import LlamaCpp
from regraft.run.scores import (
    MARKING,
    TUNED,
    Measurements,
    Scores,
    content_key,
    expect_scores,
    graft_path,
    read_scores,
    reference_name,
    scored_in,
    values_of,
    write_scores,
)
from regraft.run.spec import inputs_key
from regraft.stages.evaluate.knowledge import OPEN_BOOKS
from regraft.stages.evaluate.movement import movement
from regraft.stages.evaluate.scorer import Scorer
from regraft.stages.evaluate.suite import EvalSuite
from regraft.stages.evaluate.verdicts import gate_failures

if TYPE_CHECKING:
    from regraft.inference.models import Candidate

log = logging.getLogger(__name__)


@dataclass
class Evaluator:
    """Keeps a run's scores up to date. `Scorer` does the measuring, and a model that has its scores is not loaded."""

    root: Path
    suite: EvalSuite
    residual_source: ResidualSource
    reserved_gpus: frozenset[str] = frozenset()
    _loaded: "tuple[object, Candidate] | None" = None

    def evaluate(self, name: str) -> Scores:
        """Scores the graft `name`, and stores the scores with any failures of the quality gate.

        A graft that is already measured is only checked against the gate again.
        """
        graft = graft_path(self.root, name)
        with explaining_os_errors(graft):
            expect_scores(self.root, name)
            manifest = read_manifest(graft)
            scores = self._scores_of(name, content_key(manifest), lambda: self._load_folder(graft))
            if name != TUNED and not scores.movement:
                with suppress(RegraftError):  # The graft's checkpoint may be gone.
                    source = locate_checkpoint(graft, self.residual_source, graft)
                    scores.movement = movement(plan_graft(source, self.residual_source, manifest.options))
            instruct = self._score_references(graft)
            if not instruct.metrics and self.suite.settings.gate is None:
                log.warning("with no instruct model to compare with, and no evaluate.gate, every graft passes")
            scores.gate_failures = gate_failures(self.suite.settings.gate, scores.metrics, instruct.metrics)
            scores.judged_with, scores.best_by = self.suite.verdict_key(), self.suite.settings.best_by
            scores.instruct = values_of(instruct.metrics)
            write_scores(self.root, name, scores)
        return scores

    def evaluate_gguf(self, file: Path, programs: LlamaCpp, graft: Path, stored_as: str, content: str) -> Scores:
        """Returns the scores of a GGUF file made from `graft`, with any failures of the quality gate.

        Scores that are stored under the name `stored_as` are reused if they are of the same `content`. The new scores
        are not stored.
        """
        key, scores = self.suite.measuring_key(), read_scores(self.root, stored_as)
        earlier = self._earlier_reference(scores) if scores and scores.model == content else None
        instruct = earlier or self._score_references(graft)
        if scores is None or scores.model != content or not (earlier or fits(key, scores.measured_with)):
            log.info("scoring %s in llama-server", file)
            measured = self.scorer.measure_gguf(file, programs, open_model(graft).value_count, graft)
            scores = Scores(**dict(measured), model=content, measured_with=key, marking=MARKING)
        scores.gate_failures = gate_failures(self.suite.settings.gate, scores.metrics, instruct.metrics)
        return scores

    def instruct_scores(self) -> Measurements:
        """Returns the instruct model's scores, which are empty if the inputs do not give that model."""
        if not self._has_instruct:
            return Measurements()
        return self._scores_of(reference_name("instruct"), self.references_key, self.load_instruct)

    def load_blend(self, key: object, plan: Callable[[], Plan]) -> "Candidate":
        """Loads the graft that a plan describes, without writing it to the disk. `key` tells it from other blends."""
        return self._loaded_once(key, lambda: self._load_plan(plan()))

    def load_instruct(self) -> "Candidate":
        """Loads the instruct model, or rebuilds it in memory from the base and the stored residual."""
        source = self._without_further_residuals
        if source.instruct:
            return self._load_folder(source.instruct.with_weights().folder)
        assert source.base
        options = GraftOptions(allow_partial=True, allow_unrelated=True)
        return self.load_blend("instruct", partial(plan_graft, source.base.with_weights(), source, options))

    @property
    def references_key(self) -> Key:
        """A key that changes when the base or the instruct model does."""
        return inputs_key(self._without_further_residuals.records())

    @property
    def _without_further_residuals(self) -> ResidualSource:
        return replace(self.residual_source, plus={})

    @property
    def _has_instruct(self) -> bool:
        source = self.residual_source
        return bool(source.instruct or (source.base and source.residual))

    def _earlier_reference(self, scores: Scores) -> Scores | None:
        """Returns the instruct model's scores, if an earlier release marked them and `scores` on today's tests."""
        instruct = read_scores(self.root, reference_name("instruct"))
        is_alike = instruct and instruct.measured_with == scores.measured_with
        return instruct if is_alike and fits(self.suite.tests_key(), scores.measured_with) else None

    def _score_references(self, graft: Path) -> Measurements:
        """Scores each reference model that has no scores yet, and returns the instruct model's scores."""
        key = self.references_key
        if base := self.residual_source.base:
            self._scores_of(reference_name("base"), key, lambda: self._load_folder(base.with_weights().folder, graft))
        instruct = self.instruct_scores()
        for role in OPEN_BOOKS if self.suite.settings.knowledge and self._has_instruct else ():
            self._scores_of(reference_name(role), key, self.load_instruct, role)
        return instruct

    def _scores_of(self, name: str, model: str, load: "Callable[[], Candidate]", open_book: str = "") -> Scores:
        """Returns the scores stored under `name`, after measuring the model if they are missing or outdated."""
        scores, key = read_scores(self.root, name), self.suite.measuring_key()
        if scores is None or not (fits(model, scores.model) and fits(key, scores.measured_with)):
            candidate = load()
            log.info("scoring %s on %s", name, candidate.model.device)
            if open_book:
                measured = self.scorer.measure_with_open_book(candidate, open_book)
            else:
                # The base cannot chat, so it is spared the slow metrics.
                only = self.suite.quick_metrics(()) if name == reference_name("base") else None
                measured = self.scorer.measure(candidate, only=only)
            dtype = str(candidate.model.dtype).removeprefix("torch.")
            scores = Scores(**dict(measured), model=model, measured_with=key, marking=MARKING, dtype=dtype)
            write_scores(self.root, name, scores)
        return scores

    def _load_folder(self, folder: Path, template_from: Path | None = None) -> "Candidate":
        loader = self.scorer.loader(open_model(folder).value_count)
        return self._loaded_once((folder, template_from), partial(loader.from_folder, folder, template_from))

    def _load_plan(self, plan: Plan) -> "Candidate":
        parameters = sum(tensor.size // tensor.dtype.size for tensor in plan.tensors)
        return self.scorer.loader(parameters).from_plan(plan)

    def _loaded_once(self, key: object, load: "Callable[[], Candidate]") -> "Candidate":
        """Returns what `load` gives, and keeps that model in memory until one with another key is asked for."""
        if self._loaded and self._loaded[0] != key:
            self._loaded = None
            gc.collect()  # A model has cycles, and the next one needs its memory.
        self._loaded = self._loaded or (key, load())
        return self._loaded[1]

    @cached_property
    def scorer(self) -> Scorer:
        # A run's first scores decide the dtype, because rounding moves a loss by as much as close grafts differ.
        return Scorer(self.suite, self.reserved_gpus, partial(scored_in, self.root))
