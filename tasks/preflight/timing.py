"""Predicts the hours and the cost of each stage of a run. `regraft plan` and preflight both show this."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from regraft.core.errors import RegraftError
from regraft.core.formatting import duration_text, size_text
from regraft.inference.devices import LARGE, bytes_to_run, dtype_on
from regraft.run.effort import Effort, EndpointWork, JobSize, ModelWork
from regraft.run.stage import stages_of
from regraft.tasks.preflight.disk import DiskForecast
from regraft.train.checks.model_size import measure_model
from regraft.train.checks.predictions import count_steps
from regraft.train.estimates import speed
from regraft.train.estimates.cards import Machine
from regraft.train.estimates.cpu import this_cpu
from regraft.train.estimates.data_size import DataSize
from regraft.train.estimates.workload import ModelSize, Workload
from regraft.train.launch.job import Batch

UPLOAD_BYTES_A_SECOND = 100e6
SERVED_TOKENS_A_SECOND = 30  # For each of the requests that a server works on at once.
_ORDER = ("synthesize", "train", "evaluate", "tune", "upload")
_PROCESS_SECONDS = 8


@dataclass(frozen=True)
class StageTime:
    """What one stage adds to a run. A figure that cannot be known is None."""

    hours: float | None
    cost: float | None  # The machine for that long, and an endpoint's tokens.
    endpoint: EndpointWork | None = None


@dataclass(frozen=True)
class Timing:
    """A run's way of training on one machine, from which the time of every stage follows."""

    machine: Machine
    workload: Workload
    batch: Batch
    data: DataSize | None
    disk: DiskForecast

    @property
    def steps(self) -> float:
        return count_steps(self.disk.request.job, self.workload, self.data and self.data.sequences)

    @property
    def training_seconds(self) -> float | None:
        if not self.steps:
            return None
        saving = (self.disk.saves or 1) * self.disk.checkpoint / speed.SAVE_BYTES_A_SECOND
        a_step = speed.step_seconds(self.workload, self.machine, self.batch.accumulation)
        return self.steps * a_step + saving + speed.start_seconds(self.machine)

    @cached_property
    def efforts(self) -> dict[str, Effort]:
        data, context = self.data, self.disk.request.context
        size = JobSize(data.source_tokens, data.documents, data.replay_tokens) if data else JobSize()
        efforts = {
            stage.name: stage.effort(context, size._replace(grafts=self.disk.grafts)) for stage in stages_of(context)
        }
        return {name: effort for name, effort in efforts.items() if effort != Effort()}

    @cached_property
    def stages(self) -> dict[str, StageTime]:
        """Each stage's time, in the order of the run. A stage that is switched off takes none."""
        stages = dict.fromkeys(_ORDER, self._priced(0))
        stages |= {name: self._priced(self._seconds(effort), effort.endpoint) for name, effort in self.efforts.items()}
        return stages | {"train": self._priced(self.training_seconds), "upload": self._priced(self._upload_seconds())}

    @property
    def total(self) -> StageTime:
        def added(figures: list[float | None]) -> float | None:
            return None if None in figures else sum(filter(None, figures))

        stages = self.stages.values()
        return StageTime(added([stage.hours for stage in stages]), added([stage.cost for stage in stages]))

    @property
    def other_parameters(self) -> int:
        """The parameters of the models that stages run besides the base and the instruct model, such as a generator."""
        model = self.disk.request.job.model
        named = {work.model: work for effort in self.efforts.values() for work in effort.local if work.model}
        others = (work for name, work in named.items() if name not in (model.base, model.instruct))
        return sum(self._model_of(work).parameters for work in others)

    def too_large(self) -> Iterator[tuple[str, str]]:
        """Yields each stage that must run a model on GPUs that cannot hold it, with a sentence that says so."""
        room = self.machine.card.memory * self.machine.gpus // self.machine.nodes
        for name, effort in self.efforts.items() if room else ():
            sizes = (self._model_of(work).parameters for work in effort.local if work.device == "auto")
            if (parameters := max(sizes, default=0)) > LARGE and (needed := bytes_to_run(parameters)) > room:
                yield name, f"{name} runs a model that needs {size_text(needed)}, and the GPUs have {size_text(room)}."

    def __str__(self) -> str:
        def timed(stage: StageTime) -> str:
            return "an unknown time" if stage.hours is None else duration_text(stage.hours * 3600)

        parts = ", ".join(f"{name} {timed(stage)}" for name, stage in self.stages.items() if stage.hours != 0)
        cost = "" if self.total.cost is None else f", and to cost {self.total.cost:,.2f}"
        return f"on {self.machine}, the whole job is predicted to take {timed(self.total)}{cost}: {parts}"

    def _priced(self, seconds: float | None, endpoint: EndpointWork | None = None) -> StageTime:
        hours, price = None if seconds is None else seconds / 3600, self.disk.request.job.train.price_per_hour
        of_tokens = endpoint.cost if endpoint else None
        cost = of_tokens if hours is None or price is None else hours * price + (of_tokens or 0)
        return StageTime(hours, cost, endpoint)

    def _seconds(self, effort: Effort) -> float | None:
        if not effort.is_known:
            return None
        seconds = sum(map(self._running_seconds, effort.local))
        seconds = min(seconds, effort.most_seconds or seconds) + effort.processes * _PROCESS_SECONDS
        served = effort.endpoint
        return seconds + (served.tokens_out / (served.concurrency * SERVED_TOKENS_A_SECOND) if served else 0)

    def _running_seconds(self, work: ModelWork) -> float:
        machine = this_cpu(self.workload.model.parameters) if work.device == "cpu" else self.machine
        dtype = dtype_on("cuda" if machine.gpus else "cpu", fastest=work.is_in_fastest_dtype)
        return speed.running_seconds(work, self._model_of(work), machine, 4 if dtype == "float32" else 2)

    def _model_of(self, work: ModelWork) -> ModelSize:
        with suppress(RegraftError):  # Preflight reports a model that cannot be read.
            if work.model:
                return measure_model(work.model)
        return self.workload.model

    def _upload_seconds(self) -> float:
        """Returns the time that uploads add. They go on beside training, but the last files can only follow it."""
        disk, to = self.disk, self.disk.destinations
        in_all = (disk.published if to.to else 0) + (disk.backed_up if to.backup else 0)
        last = (disk.graft if to.to else 0) + (disk.checkpoint if to.backup else 0)
        return max(last / UPLOAD_BYTES_A_SECOND, in_all / UPLOAD_BYTES_A_SECOND - (self.training_seconds or 0))
