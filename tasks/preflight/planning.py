"""Predicts what a run would need on a machine that need not be here. It reads the model's config, and no weights."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from regraft.core.errors import InputError, RegraftError, UsageError
from regraft.core.formatting import size_text
from regraft.data.files import files_of
from regraft.tasks.preflight.disk import DiskForecast
from regraft.tasks.preflight.request import PreflightRequest
from regraft.tasks.preflight.timing import Timing
from regraft.train.builtin.lora import LoraSettings
from regraft.train.checks.batch import tuned
from regraft.train.checks.model_size import measure_model
from regraft.train.checks.predictions import count_saves, workload_of
from regraft.train.estimates import speed
from regraft.train.estimates.cards import CARDS, Machine
from regraft.train.estimates.data_size import DataSize
from regraft.train.estimates.memory import Memory, predict_memory
from regraft.train.estimates.tuning import fits
from regraft.train.estimates.workload import ModelSize, Workload
from regraft.train.launch.backends import backend_of
from regraft.train.launch.backends.data_checks import size_of, survey
from regraft.train.launch.job import Batch, Job
from regraft.train.launch.placement import place

_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_MOST_TOKENISED, BYTES_A_TOKEN = 100_000_000, 4
# The ways that need less memory by changing what or how the model learns, each with its changes to `train`.
_LIGHTER: dict[str, dict[str, Any]] = {
    "adamw8bit": {"args.optim": "adamw_bnb_8bit"},
    "adafactor": {"args.optim": "adafactor"},
    "bf16": {"weights_dtype": "bf16"},
    "bf16+adafactor": {"weights_dtype": "bf16", "args.optim": "adafactor"},
    "lora": {"lora.quantize": False},
    "qlora": {"lora.quantize": True},
}


@dataclass(frozen=True)
class Way:
    """One way to train: a strategy, such as ZeRO-3, on one machine, with the batch settings that suit it."""

    machine: Machine
    strategy: str
    workload: Workload
    batch: Batch
    changes: dict[str, Any]  # The keys of `train` that must be set for it. Empty if the config gives it as it stands.
    lighter: str | None = None  # Its name in `_LIGHTER`.

    @property
    def name(self) -> str:
        adapter = ("qlora" if self.workload.quantized else "lora") if self.workload.adapter else None
        offload = "offload" if self.workload.offload_optimizer else None
        return "+".join(filter(None, (self.strategy, offload, adapter or self.lighter)))

    @property
    def memory(self) -> Memory:
        return predict_memory(self.workload)

    @property
    def fits(self) -> bool:
        """True if the predicted memory fits on each GPU or, with none, on the host.

        Headroom is required, unless the peak is one that no batch setting changes. As in preflight, that peak only has
        to fit.
        """
        room, memory = self.machine.card.memory, self.memory
        return fits(self.workload, room) or 0 < memory.gpu == memory.gpu_fixed <= room

    @property
    def tokens_a_step(self) -> int:
        return self.batch.sequences * self.workload.world_size * self.workload.sequence_length

    @property
    def tokens_a_second(self) -> float:
        return self.tokens_a_step / speed.step_seconds(self.workload, self.machine, self.batch.accumulation)


@dataclass(frozen=True)
class Planner:
    """Compares the ways of training one config on different machines."""

    request: PreflightRequest
    model: ModelSize
    data: DataSize | None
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
            model = measure_model(job.base, job.train.freeze, job.train.lora)
        except RegraftError as error:
            if not request.settings.parameters:
                raise
            model = ModelSize(request.settings.parameters)
            assumptions.append(f"A dense model of preflight.parameters, without its activations. {error}")
        data, has_budget = None, job.train.tokens or job.number("max_steps") > 0
        if not has_budget or job.argument("save_strategy") == "epoch":
            data = data_size(job, assumptions)
        elif job.synthesize or job.written.replay:
            with suppress(InputError):  # Training's own time is known without the data, which may be elsewhere.
                data = data_size(job, assumptions)
        return cls(request, model, data, assumptions)

    def ways(self, machine: Machine, *, lighter: bool = True) -> list[Way]:
        """Returns each way of training on a machine, with the config's own way first.

        Without `lighter`, only those are returned that train what the config trains, with its optimizer.
        """
        job = _on(machine, self.request.job)
        plain = {"strategy": "single" if machine.gpus <= 1 else "ddp", "offload": False}
        ways = [self._way(job, machine, {}), self._way(job, machine, plain)]
        if machine.gpus and not job.train.lora:
            zero = ({"strategy": name, "offload": offload} for name in ("zero2", "zero3") for offload in (False, True))
            ways += [self._way(job, machine, changes) for changes in zero]
        if lighter and backend_of(job).reads_data and self.model.adapter_parameters:
            for name, changes in _LIGHTER.items():
                is_adapter = "lora.quantize" in changes
                if (not job.train.from_scratch) if is_adapter else (machine.gpus and not job.train.lora):
                    ways.append(replace(self._way(job, machine, plain | changes), lighter=name))
        return [ways[0], *(way for way in ways[1:] if way.name != ways[0].name and way.workload != ways[0].workload)]

    def smallest(self, cards: tuple[str, ...] = ()) -> Way | None:
        """Returns the fastest way on the machine with the least GPU memory that fits, or None if none fits.

        Offload is not considered, because the answer would nearly always be one small card with a huge host.
        """
        machines = (Machine(count, card) for count in _COUNTS for card in CARDS if not cards or card.name in cards)
        # Memory is compared in whole GiB, so that of two cards of one class, the slower and cheaper comes first.
        for machine in sorted(
            machines, key=lambda machine: (machine.nodes, machine.gpus * (machine.card.mib >> 10), machine.card.tflops)
        ):
            ways = self.ways(machine, lighter=False)
            if way := fastest([way for way in ways if not way.workload.offload_optimizer]):
                return way
        return None

    def disk(self, way: Way, request: PreflightRequest | None = None) -> DiskForecast:
        saves = count_saves(self.request.job, way.workload, self.data and self.data.sequences)
        request = replace(request or self.request, spare_gpus=() if way.machine.gpus else None)
        return DiskForecast.of(request, way.workload, saves)

    def timing(self, way: Way) -> Timing:
        return Timing(way.machine, way.workload, way.batch, self.data, self.disk(way))

    def hours(self, way: Way) -> float | None:
        """Returns the predicted hours of training, or None if the way does not fit or the steps are not known."""
        seconds = self.timing(way).training_seconds if way.fits else None
        return seconds and seconds / 3600

    def _way(self, job: Job, machine: Machine, changes: dict[str, Any]) -> Way:
        job = _changed(job, changes) if changes else job
        placement, batch = place(job, [], None), job.batch
        way = Way(machine, placement.strategy, workload_of(job, placement, self.model, batch), batch, changes)
        if (way.fits and not changes and not job.train.auto_tune) or job.why_batch_is_fixed:
            return way
        workload, batch, _ = tuned(way.workload, batch, machine.card.memory)
        is_as_given = job.train.auto_tune or batch == job.batch
        return replace(
            way, workload=workload, batch=batch, changes=changes | ({} if is_as_given else {"auto_tune": True})
        )


def fastest(ways: list[Way]) -> Way | None:
    """Returns the fastest way that fits, which on one machine is the cheapest. Of equals, the first is returned."""
    return max((way for way in ways if way.fits), key=lambda way: round(way.tokens_a_second), default=None)


def _changed(job: Job, changes: dict[str, Any]) -> Job:
    """Returns the job with those keys of `train` set, and without the user's own DeepSpeed or accelerate config."""
    update = dict.fromkeys(("deepspeed_config", "accelerate_config")) | {"launcher": "auto"} | changes
    if "args.optim" in update:
        update["args"] = job.train.args | {"optim": update.pop("args.optim")}
    if "lora.quantize" in update:
        update["lora"] = (job.train.lora or LoraSettings()).model_copy(update={"quantize": update.pop("lora.quantize")})
    return replace(job, train=job.train.model_copy(update=update))


def _on(machine: Machine, job: Job) -> Job:
    """Returns the job as it would run on a machine. A config for one GPU is taken to mean DDP on several."""
    changes: dict[str, Any] = {"device": "gpu" if machine.gpus else "cpu", "gpu_ids": None, "nodes": machine.nodes}
    if machine.gpus or job.train.device != "cpu":
        changes["processes"] = max(machine.gpus // machine.nodes, 1)
    if machine.gpus > 1 and (job.train.strategy == "single" or job.train.launcher == "python"):
        changes |= {"strategy": "auto", "launcher": "auto"}
    return replace(job, train=job.train.model_copy(update=changes))


def data_size(job: Job, assumptions: list[str]) -> DataSize | None:
    """Returns the size of the data, or None if it is not local. It adds to `assumptions`."""
    if job.data is None or not all(source.path.startswith("/") for source in job.data.train):
        return None
    files = [path for source in job.data.train for path in files_of(source)]
    size = sum(path.stat().st_size for path in files)
    if size > _MOST_TOKENISED or not backend_of(job).reads_data:
        assumptions.append(
            f"The data's {size_text(size)} are taken to have {BYTES_A_TOKEN} bytes a token. "
            "`regraft data` counts the tokens."
        )
        tokens = size // BYTES_A_TOKEN
        data = DataSize(tokens, len(files), tokens // job.data.max_length).with_unwritten(job)
    else:
        with tempfile.TemporaryDirectory() as folder:
            elsewhere = replace(job, root=Path(folder))
            data = size_of(survey(backend_of(elsewhere), restart=True), elsewhere)
    if job.written.texts and job.synthesize:
        times = job.synthesize.times_of(max(data.source_tokens, 1))
        assumptions.append(f"`synthesize` writes {times:.3g} times the documents' {data.source_tokens:,} tokens.")
    return data
