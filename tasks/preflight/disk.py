"""Predicts what a run will hold on the disk and upload, and compares that with the room that there is."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.weights.dtypes import SAVE_DTYPES
from regraft.core.findings import Finding
from regraft.core.formatting import counted, size_text
from regraft.core.storage import ASK_FOR_A_BUDGET, UNKNOWN_SPACE, free_bytes, hides_its_quota, tree_bytes
from regraft.graft.undo.inputs import INPUTS, bytes_to_copy, inputs_of_undo, without_a_copy
from regraft.graft.undo.size import correction_bytes
from regraft.run.retention.settings import Keep
from regraft.run.spec import GraftSpec
from regraft.run.stage import DiskNeed, stages_of
from regraft.stages.destinations.settings import PublishSettings, hub_repository, publish_settings
from regraft.tasks.preflight.request import PreflightRequest
from regraft.train.estimates.disk import Held, checkpoint_bytes, most_held
from regraft.train.estimates.workload import ModelSize, Workload
from regraft.train.launch.backends import backend_of

_FREE_HUB_ACCOUNT = 100e9  # Of private storage.


@dataclass(frozen=True)
class DiskForecast:
    request: PreflightRequest
    model: ModelSize
    checkpoint: int
    saves: int | None
    is_fp32: bool = False
    is_adapter: bool = False

    @classmethod
    def of(cls, request: PreflightRequest, workload: Workload, saves: int | None) -> "DiskForecast":
        # Without gathered weights, a graft reads ZeRO's fp32 master weights.
        is_fp32 = workload.weight_bytes == 4 or (workload.zero_stage == 3 and not workload.gathers_weights)
        return cls(request, workload.model, checkpoint_bytes(workload), saves, is_fp32, workload.adapter)

    @cached_property
    def needs(self) -> dict[str, DiskNeed]:
        """What each stage adds to the run's folder, by the stage's name."""
        context = self.request.context
        needs = {stage.name: stage.disk_need(context, self.model.parameters) for stage in stages_of(context)}
        return {name: need for name, need in needs.items() if need.what and self.request.graft}

    @property
    def graft(self) -> int:
        """The size of one graft, with what stages keep beside every graft."""
        if (settings := self.request.graft) is None:
            return 0
        own = self.model.parameters * SAVE_DTYPES[settings.save_dtype].size + self.model.side_file_bytes
        return own + sum(need.each_graft for need in self.needs.values())

    @property
    def undo(self) -> int:
        """The size of one undo record."""
        if (
            not (self.request.retention and self.graft and self._prunes)
            or (undo := self.request.retention.undo) == "none"
        ):
            return 0
        if self.is_adapter:  # Its record holds the adapter whole, which is a third of the checkpoint.
            return self.checkpoint // 3
        return correction_bytes(self.model.parameters, float(self.is_fp32), undo) + self.model.side_file_bytes

    @cached_property
    def inputs(self) -> int:
        """The size of the copies of the local models and residuals that the undo records need."""
        model, graft = self.request.job.model, self.request.graft
        if not (self.undo and self.held.undo_records and graft and model.grafts) or self.is_adapter:
            return 0
        inputs = GraftSpec.offline(model, graft).inputs
        return bytes_to_copy(without_a_copy(inputs_of_undo(inputs, graft.options()), []).values())

    @property
    def destinations(self) -> PublishSettings:
        return publish_settings(self.request.stages)

    @property
    def held(self) -> Held:
        job, retention = self.request.job, self.request.retention

        def kept(keep: Keep | None) -> int | None:
            return keep.latest + keep.best + ((self.saves or 0) // keep.every if keep.every else 0) if keep else None

        checkpoints = kept(retention.checkpoints) if retention and self._prunes else None
        if backend_of(job).obeys_save_total_limit and (limit := int(job.number("save_total_limit"))):
            checkpoints = min(checkpoints or limit, limit)
        grafts = kept(retention.grafts) if retention and retention.prune_final_grafts else None
        return self._most_held(checkpoints, grafts)

    @property
    def grafts(self) -> int:
        """How many models the run writes: the checkpoints' grafts, and further ones such as the tuned model."""
        of_checkpoints = 1 if self._grafts_only_the_last else self.saves or 1
        return of_checkpoints + sum(need.models for need in self.needs.values()) if self.request.graft else 0

    @property
    def peak(self) -> int:
        return self._size(self.held)

    @property
    def least(self) -> int:
        """The smallest peak disk use that clean-up can achieve.

        It applies when `retention.disk_budget` makes clean-up delete what the policy would keep.
        """
        prunes_grafts = self.request.retention and self.request.retention.prune_final_grafts
        return self._size(self._most_held(1 if self._prunes else None, 1 if prunes_grafts else None))

    @property
    def published(self) -> int:
        """The bytes that would be published."""
        count = 1 if self.destinations.grafts == "best" else self.grafts
        return count * self.graft + sum(need.once for need in self.needs.values())

    @property
    def backed_up(self) -> int:
        """The bytes that would be sent to a backup, if the link keeps pace with training."""
        is_published = self.destinations.to and self.destinations.grafts == "all"
        graft = self.graft if self.undo and not is_published else 0
        return (self.saves or 1) * self.checkpoint + ((self.saves or 1) - 1) * (self.undo + graft) + self.inputs

    @property
    def figures(self) -> dict[str, int]:
        figures = {"checkpoint": self.checkpoint, "graft": self.graft, "undo": self.undo, "peak_disk": self.peak}
        figures |= {"undo_inputs": self.inputs} if self.inputs else {}
        figures |= {name: size for name, need in self.needs.items() if (size := need.once + need.scratch)}
        figures |= {"upload": self.published} if self.destinations.to else {}
        return {f"{name}_bytes": size for name, size in figures.items()}

    def __str__(self) -> str:
        held = self.held
        parts = f"{counted(held.checkpoints, 'checkpoint')} of {size_text(self.checkpoint)}"
        if self.graft:
            parts += f" and {counted(held.grafts, 'graft')} of {size_text(self.graft)}"
        if self.undo and held.undo_records:
            parts += f", with {counted(held.undo_records, 'undo record')} of about {size_text(self.undo)}"
        if self.inputs:
            parts += f", {size_text(self.inputs)} of copies of the inputs that those need"
        for need in self.needs.values():
            parts += (
                f", and {size_text(size)} for {need.what}"
                if (size := need.once + need.scratch)
                else f", and {need.what}"
            )
        return parts

    @property
    def _prunes(self) -> bool:
        retention = self.request.retention
        if retention is None or self._grafts_only_the_last:  # A checkpoint that has no graft stays.
            return False
        return self.request.job.model.grafts or (retention.allow_exported if self.graft else retention.prune_ungrafted)

    @property
    def _grafts_only_the_last(self) -> bool:
        return self.request.graft is not None and self.request.merge.checkpoints == "last"

    def _most_held(self, kept_checkpoints: int | None, kept_grafts: int | None) -> Held:
        held = most_held(self.saves, kept_checkpoints, kept_grafts, bool(self.graft))
        if self._grafts_only_the_last:
            return Held(held.checkpoints, 1, 0)
        if any(need.delays_cleanup for need in self.needs.values()):
            everything = most_held(self.saves, None, None, bool(self.graft))
            return Held(everything.checkpoints, everything.grafts, min(held.undo_records, 1))
        return held

    def _size(self, held: Held) -> int:
        of_stages = sum(need.models * self.graft + need.once + need.scratch for need in self.needs.values())
        return held.size(self.checkpoint, self.graft, self.undo) + self.inputs + of_stages


def check_disk(forecast: DiskForecast) -> Iterator[Finding]:
    request, peak = forecast.request, forecast.peak
    root, budget = request.job.root, request.retention and request.retention.disk_budget
    room = free_bytes(root) + tree_bytes(root / INPUTS)
    room += sum(tree_bytes(checkpoint.path) for checkpoint in find_checkpoints(root))
    limited_by = f"{root} has room for"
    if budget and budget < room:
        room, limited_by, peak = budget, "retention.disk_budget is", min(peak, max(budget, forecast.least))
    needs = f"the run is predicted to hold {'' if forecast.saves else 'at least '}{size_text(peak)} ({forecast})"
    if peak > room:
        fix = "use a larger disk, save less often, or keep less with `retention`."
        yield Finding("error", "disk", f"{needs}; {limited_by} {size_text(room)}.", fix)
    elif not budget and hides_its_quota(root):
        yield Finding("warning", "disk", f"{needs}; at {root}, {UNKNOWN_SPACE}.", ASK_FOR_A_BUDGET)
    else:
        yield Finding("ok", "disk", f"{needs}; {limited_by} {size_text(room)}.")
    if 0 < (threshold := request.settings.min_free_disk_gb) * 1e9 < forecast.peak:
        message = f"{threshold:g} GB of disk (preflight.min_free_disk_gb) is too little for {size_text(forecast.peak)}."
        yield Finding("warning", "disk", message, "raise that setting, and rent a disk of the predicted size.")


def check_upload(forecast: DiskForecast) -> Iterator[Finding]:
    settings, size = forecast.destinations, forecast.published
    if settings.to and size:
        message = f"{'about' if forecast.saves else 'at least'} {size_text(size)} will go to {settings.to}"
        if hub_repository(settings.to) and settings.private and size > _FREE_HUB_ACCOUNT:
            message += f", and a free account holds {size_text(_FREE_HUB_ACCOUNT)} in private."
            yield Finding(
                "warning", "upload", message, "check your plan, save less often, or set publish.grafts: best."
            )
        else:
            yield Finding("ok", "upload", f"{message}.")
