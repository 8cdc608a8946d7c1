"""Scores a run's grafts against its two references, and searches for a scale. Runs in a child process."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from regraft.checkpoints.checkpoint import Checkpoint
from regraft.checkpoints.model_files import GRAFT_FOLDER
from regraft.errors import InputError, RegraftError, explaining_os_errors
from regraft.evaluate.devices import choose_device
from regraft.evaluate.exam import Exam
from regraft.evaluate.movement import movement
from regraft.evaluate.verdicts import Point, gate_failures, winning_scale
from regraft.graft.manifest import read_manifest
from regraft.graft.options import GraftOptions
from regraft.graft.plan import plan_graft
from regraft.graft.settings import SearchSettings
from regraft.graft.sources import Donors, Source
from regraft.graft.undo.cleaned import locate_checkpoint
from regraft.keys import fits
from regraft.root.scores import Scorecard, Scores, content_key, expect_card, read_card, reference_name, write_card
from regraft.root.wanted import inputs_key
from regraft.weights.index import open_weights

if TYPE_CHECKING:
    from regraft.evaluate.models import Candidate, Loader

log = logging.getLogger(__name__)


@dataclass
class Judge:
    root: Path
    exam: Exam
    donors: Donors
    reserved_gpus: frozenset[str] = frozenset()
    _parameters: int = 0

    def judge(self, checkpoint: Checkpoint) -> Scorecard:
        """A graft that is already measured is only held against the gate again."""
        graft = checkpoint.path / GRAFT_FOLDER
        with explaining_os_errors(graft):
            expect_card(self.root, checkpoint.name)
            manifest = read_manifest(graft)
            self._parameters = open_weights(graft).value_count
            card = self._card(checkpoint.name, content_key(manifest), lambda: self._loader.from_folder(graft))
            with suppress(RegraftError):  # Its source may be gone.
                card.movement = card.movement or movement(
                    plan_graft(locate_checkpoint(checkpoint.path, self.donors), self.donors, manifest.options)
                )
            instruct = self._references(graft).get("instruct", Scores())
            if not instruct.metrics and self.exam.settings.gate is None:
                log.warning("with no instruct model to compare with, and no evaluate.gate, every graft passes")
            card.gate_failures = gate_failures(self.exam.settings.gate, card.metrics, instruct.metrics)
            card.judged_with, card.ranked_by = self.exam.judging_key(), self.exam.ranked_by
            write_card(self.root, checkpoint.name, card)
        return card

    def search(self, source: Source, options: GraftOptions, search: SearchSettings) -> tuple[float, list[Point]]:
        """The winning scale, and the curve."""
        curve = []
        for scale in sorted(set(search.scales)):
            plan = plan_graft(source, self.donors, replace(options, scale=scale))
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

    def _references(self, graft: Path) -> dict[str, Scorecard]:
        base, instruct, residual = self.donors.base, self.donors.instruct, self.donors.residual
        loads: dict[str, Callable[[], Candidate]] = {}
        if base:
            loads["base"] = lambda: self._loader.from_folder(base.with_weights().folder, graft)
        if instruct:
            loads["instruct"] = lambda: self._loader.from_folder(instruct.with_weights().folder)
        elif base and residual:
            options = GraftOptions(allow_partial=True, allow_unrelated=True)
            loads["instruct"] = lambda: self._loader.from_plan(plan_graft(base.with_weights(), self.donors, options))
        key = inputs_key(self.donors.records())
        return {role: self._card(reference_name(role), key, load) for role, load in loads.items()}

    def _card(self, name: str, model: str, load: "Callable[[], Candidate]") -> Scorecard:
        card, key = read_card(self.root, name), self.exam.measuring_key()
        if card is None or not (fits(model, card.model) and fits(key, card.measured_with)):
            log.info("scoring %s on %s", name, self._loader.device)
            card = Scorecard(**dict(self._measure(load())), model=model, measured_with=key)
            write_card(self.root, name, card)
        return card

    def _measure(self, candidate: "Candidate", *, harness: bool = True) -> Scores:
        from regraft.evaluate.measuring import measure

        return measure(candidate, self.exam, harness=harness)

    @cached_property
    def _loader(self) -> "Loader":
        device = choose_device(self.exam.settings.device, self._parameters, self.reserved_gpus)
        from regraft.evaluate.models import Loader

        return Loader(device, self.exam.settings.trust_remote_code)
