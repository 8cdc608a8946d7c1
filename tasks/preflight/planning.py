"""Predicts what a run would need on GPUs that are not here. It reads the model's config, and no weights."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from regraft.core.errors import RegraftError, UsageError
from regraft.core.formatting import size_text
from regraft.data.files import files_of
from regraft.tasks.preflight.disk import DiskForecast
from regraft.tasks.preflight.request import PreflightRequest
from regraft.train.checks.batch import tuned
from regraft.train.checks.model_size import measure_model
from regraft.train.checks.predictions import count_saves, count_steps, workload_of
from regraft.train.estimates import speed
from regraft.train.estimates.cards import CARDS, Machine
from regraft.train.estimates.memory import Memory, predict_memory
from regraft.train.estimates.tuning import fits
from regraft.train.estimates.workload import ModelSize, Workload
from regraft.train.launch.backends import backend_of
from regraft.train.launch.backends.data_checks import survey
from regraft.train.launch.job import Batch, Job
from regraft.train.launch.placement import place

_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_MOST_TOKENISED, _BYTES_A_TOKEN = 100_000_000, 4


@dataclass(frozen=True)
class Way:
    """One way to train: a strategy, such as ZeRO-3, on one machine, with the batch settings that suit it."""

    machine: Machine
    strategy: str
    workload: Workload
    batch: Batch
    is_configured: bool  # True if the config gives this strategy and batch as it stands.

    @property
    def name(self) -> str:
        return f"{self.strategy}+offload" if self.workload.offload_optimizer else self.strategy

    @property
    def memory(self) -> Memory:
        return predict_memory(self.workload)

    @property
    def fits(self) -> bool:
        """True if the predicted memory fits on each GPU.

        Headroom is required, unless the peak is one that no batch setting changes. As in preflight, that peak only has
        to fit.
        """
        room, memory = self.machine.card.memory, self.memory
        return fits(self.workload, room) or memory.gpu == memory.gpu_fixed <= room

    @property
    def tokens_a_step(self) -> int:
        return self.batch.micro * self.batch.accumulation * self.machine.gpus * self.workload.sequence_length

    @property
    def tokens_a_second(self) -> float:
        return self.tokens_a_step / speed.step_seconds(self.workload, self.machine, self.batch.accumulation)


@dataclass(frozen=True)
class Planner:
    """Compares the ways of training one config on different machines."""

    request: PreflightRequest
    model: ModelSize
    epoch_sequences: int | None
    assumptions: list[str]

    @classmethod
    def of(cls, request: PreflightRequest) -> "Planner":
        job, assumptions = request.job, list[str]()
        if not backend_of(job).trains_base:
            raise UsageError(
                f"`regraft plan` cannot predict a {job.train.launcher} run. "
                "`regraft run --dry-run` gives its steps and disk."
            )
        try:
            model = measure_model(job.base, job.train.freeze)
        except RegraftError as error:
            if not request.settings.parameters:
                raise
            model = ModelSize(request.settings.parameters)
            assumptions.append(f"A dense model of preflight.parameters, without its activations. {error}")
        needs_data = not (job.train.tokens or job.number("max_steps") > 0) or job.argument("save_strategy") == "epoch"
        return cls(request, model, _epoch_sequences(job, assumptions) if needs_data else None, assumptions)

    def ways(self, machine: Machine) -> list[Way]:
        """Returns each way of training on a machine, with the config's own way first."""
        job = _on(machine, self.request.job)
        own, ways = self._way(job, machine, is_configured=True), []
        for strategy in ("single" if machine.gpus == 1 else "ddp", "zero2", "zero3"):
            for offload in (False, True) if strategy.startswith("zero") else (False,):
                changes = dict.fromkeys(("deepspeed_config", "accelerate_config")) | {"launcher": "auto"}
                train = job.train.model_copy(update=changes | {"strategy": strategy, "offload": offload})
                ways.append(self._way(replace(job, train=train), machine, is_configured=False))
        return [own, *(way for way in ways if way.name != own.name)]

    def smallest(self, cards: tuple[str, ...] = ()) -> Way | None:
        """Returns the fastest way on the machine with the least GPU memory that fits, or None if none fits.

        Offload is not considered, because the answer would nearly always be one small card with a huge host.
        """
        machines = (Machine(count, card) for count in _COUNTS for card in CARDS if not cards or card.name in cards)
        # Memory is compared in whole GiB, so that of two cards of one class, the slower and cheaper comes first.
        for machine in sorted(
            machines, key=lambda machine: (machine.nodes, machine.gpus * (machine.card.mib >> 10), machine.card.tflops)
        ):
            if fitting := [way for way in self.ways(machine) if way.fits and not way.workload.offload_optimizer]:
                return fastest(fitting)
        return None

    def steps(self, way: Way) -> float:
        return count_steps(self.request.job, way.workload, self.epoch_sequences)

    def disk(self, way: Way, request: PreflightRequest | None = None) -> DiskForecast:
        saves = count_saves(self.request.job, way.workload, self.epoch_sequences)
        return DiskForecast.of(request or self.request, way.workload, saves)

    def hours(self, way: Way) -> float | None:
        """Returns the predicted hours of training, or None if the number of steps is not known."""
        if not (steps := self.steps(way)):
            return None
        disk = self.disk(way)
        saving = (disk.saves or 1) * disk.checkpoint / speed.SAVE_BYTES_A_SECOND
        return (steps * way.tokens_a_step / way.tokens_a_second + saving + speed.START_SECONDS) / 3600

    def _way(self, job: Job, machine: Machine, *, is_configured: bool) -> Way:
        placement, batch = place(job, [], None), job.batch
        way = Way(machine, placement.strategy, workload_of(job, placement, self.model, batch), batch, is_configured)
        if (way.fits and is_configured and not job.train.auto_tune) or job.why_batch_is_fixed:
            return way
        workload, batch, _ = tuned(way.workload, batch, machine.card.memory)
        is_configured = is_configured and (job.train.auto_tune or batch == job.batch)
        return replace(way, workload=workload, batch=batch, is_configured=is_configured)


def fastest(ways: list[Way]) -> Way:
    return max(ways, key=lambda way: way.tokens_a_second)


def _on(machine: Machine, job: Job) -> Job:
    """Returns the job as it would run on a machine. A config for one GPU is taken to mean DDP on several."""
    changes = {"device": "gpu", "gpu_ids": None, "nodes": machine.nodes, "processes": machine.gpus // machine.nodes}
    if machine.gpus > 1 and (job.train.strategy == "single" or job.train.launcher == "python"):
        changes |= {"strategy": "auto", "launcher": "auto"}
    return replace(job, train=job.train.model_copy(update=changes))


def _epoch_sequences(job: Job, assumptions: list[str]) -> int | None:
    """Returns the number of sequences in an epoch, or None if the data is not local. It adds to `assumptions`."""
    if job.data is None or not all(source.path.startswith("/") for source in job.data.train):
        return None
    size = sum(path.stat().st_size for source in job.data.train for path in files_of(source))
    if size > _MOST_TOKENISED or not backend_of(job).reads_data:
        assumptions.append(
            f"The data's {size_text(size)} are taken to have {_BYTES_A_TOKEN} bytes a token. "
            "`regraft data` counts the tokens."
        )
        sequences = size / _BYTES_A_TOKEN / job.data.max_length
    else:
        with tempfile.TemporaryDirectory() as folder:
            summary = survey(backend_of(replace(job, root=Path(folder))), restart=True).summary
        # A few long documents may leave much of their last sequence empty. The texts that are generated from them will
        # not, so tokens are counted.
        sequences = summary.tokens / job.data.max_length if job.written.texts else summary.sequences
    if job.written.texts and job.synthesize:
        sequences *= 1 + (times := job.synthesize.times_of(max(round(sequences * job.data.max_length), 1)))
        assumptions.append(f"`synthesize` writes {times:.3g} times the documents' tokens.")
    if job.written.replay and job.data.replay:
        sequences /= 1 - job.data.replay.share
    return max(round(sequences), 1)
