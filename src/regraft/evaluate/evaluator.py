"""Scores a run's grafts against its two references, and searches for a scale. Runs in a child process."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from regraft.errors import InputError, RegraftError, explaining_os_errors
from regraft.evaluate.devices import choose_device
from regraft.evaluate.movement import movement
from regraft.evaluate.suite import EvalSuite
from regraft.evaluate.verdicts import Point, gate_failures, winning_scale
from regraft.graft.manifest import read_manifest
from regraft.graft.options import GraftOptions
from regraft.graft.plan import plan_graft
from regraft.graft.settings import SearchSettings
from regraft.graft.sources import ResidualSource, Source
from regraft.graft.undo.cleaned import locate_checkpoint
from regraft.keys import fits
from regraft.layouts.checkpoint import Checkpoint
from regraft.layouts.model_files import GRAFT_FOLDER
from regraft.rundir.scores import (
    Measurements,
    Scores,
    content_key,
    expect_scores,
    read_scores,
    reference_name,
    write_scores,
)
from regraft.rundir.spec import inputs_key
from regraft.weights.index import open_weights

if TYPE_CHECKING:
    from regraft.evaluate.models import Candidate, Loader

log = logging.getLogger(__name__)


@dataclass
class Evaluator:
    root: Path
    suite: EvalSuite
    residual_source: ResidualSource
    reserved_gpus: frozenset[str] = frozenset()
    _parameters: int = 0

    def evaluate(self, checkpoint: Checkpoint) -> Scores:
        """A graft that is already measured is only held against the gate again."""
        graft = checkpoint.path / GRAFT_FOLDER
        with explaining_os_errors(graft):
            expect_scores(self.root, checkpoint.name)
            manifest = read_manifest(graft)
            self._parameters = open_weights(graft).value_count
            scores = self._scores_of(checkpoint.name, content_key(manifest), lambda: self._loader.from_folder(graft))
            with suppress(RegraftError):  # Its source may be gone.
                scores.movement = scores.movement or movement(
                    plan_graft(
                        locate_checkpoint(checkpoint.path, self.residual_source), self.residual_source, manifest.options
                    )
                )
            instruct = self._references(graft).get("instruct", Measurements())
            if not instruct.metrics and self.suite.settings.gate is None:
                log.warning("with no instruct model to compare with, and no evaluate.gate, every graft passes")
            scores.gate_failures = gate_failures(self.suite.settings.gate, scores.metrics, instruct.metrics)
            scores.judged_with, scores.ranked_by = self.suite.verdict_key(), self.suite.ranked_by
            write_scores(self.root, checkpoint.name, scores)
        return scores

    def search(self, source: Source, options: GraftOptions, search: SearchSettings) -> tuple[float, list[Point]]:
        """The winning scale, and the curve."""
        curve = []
        for scale in sorted(set(search.scales)):
            plan = plan_graft(source, self.residual_source, replace(options, scale=scale))
            self._parameters = sum(tensor.size // tensor.dtype.size for tensor in plan.tensors)
            needs_harness = any("/" in name for name in (search.metric, *search.keeping))
            metrics = self._measure(self._loader.from_plan(plan), harness=needs_harness).metrics
            if search.metric not in metrics:
                raise InputError(
                    f"{source.location}: {search.metric} could not be measured. Correct graft.search.metric."
                )
            curve.append({"scale": scale, **{name: each.value for name, each in metrics.items()}})
            log.info("scale %g: %s", scale, ", ".join(f"{name} {each.value:.3f}" for name, each in metrics.items()))
        return winning_scale(curve, search), curve

    def _references(self, graft: Path) -> dict[str, Scores]:
        base, instruct, residual = (
            self.residual_source.base,
            self.residual_source.instruct,
            self.residual_source.residual,
        )
        loads: dict[str, Callable[[], Candidate]] = {}
        if base:
            loads["base"] = lambda: self._loader.from_folder(base.with_weights().folder, graft)
        if instruct:
            loads["instruct"] = lambda: self._loader.from_folder(instruct.with_weights().folder)
        elif base and residual:
            options = GraftOptions(allow_partial=True, allow_unrelated=True)
            loads["instruct"] = lambda: self._loader.from_plan(
                plan_graft(base.with_weights(), self.residual_source, options)
            )
        key = inputs_key(self.residual_source.records())
        return {role: self._scores_of(reference_name(role), key, load) for role, load in loads.items()}

    def _scores_of(self, name: str, model: str, load: "Callable[[], Candidate]") -> Scores:
        scores, key = read_scores(self.root, name), self.suite.measuring_key()
        if scores is None or not (fits(model, scores.model) and fits(key, scores.measured_with)):
            log.info("scoring %s on %s", name, self._loader.device)
            scores = Scores(**dict(self._measure(load())), model=model, measured_with=key)
            write_scores(self.root, name, scores)
        return scores

    def _measure(self, candidate: "Candidate", *, harness: bool = True) -> Measurements:
        from regraft.evaluate.measuring import measure

        return measure(candidate, self.suite, harness=harness)

    @cached_property
    def _loader(self) -> "Loader":
        device = choose_device(self.suite.settings.device, self._parameters, self.reserved_gpus)
        from regraft.evaluate.models import Loader

        return Loader(device, self.suite.settings.trust_remote_code)
