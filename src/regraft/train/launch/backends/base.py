"""The interface of a trainer back end, which holds everything that differs between trainers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.core.findings import Finding
from regraft.core.hardware.gpus import list_gpus
from regraft.core.keys import Key, key_of, literal_key
from regraft.data.settings import DataSettings
from regraft.graft.settings import ModelSettings
from regraft.train.estimates.data_size import DataSize
from regraft.train.launch.attempt import Attempt
from regraft.train.launch.job import Batch, Job
from regraft.train.launch.output import Output
from regraft.train.launch.placement import Fixed, Placement, place
from regraft.train.launch.plan import LaunchPlan
from regraft.train.launch.settings import TrainSettings

BATCH_SETTINGS = ("per_device_train_batch_size", "gradient_accumulation_steps")


class Footprint(NamedTuple):
    """The size of a model and its checkpoints, and how many checkpoints the run saves."""

    parameters: int
    checkpoint_bytes: int
    saves: int


def sequences_in(checkpoint: Checkpoint) -> int | None:
    """Returns how many sequences each process trained on in a checkpoint's last step, or None if it does not say."""
    micro, accumulation = map(checkpoint.trainer_setting, BATCH_SETTINGS)
    return micro * accumulation if isinstance(micro, int) and isinstance(accumulation, int) else None


class Backend(ABC):
    """One kind of trainer: how to start it, what to check first, how to read its log, and when it has finished.

    The defaults suit a program that is built on transformers' Trainer.
    """

    # The values of `train.launcher` that select this back end.
    launchers: tuple[str, ...] = ("auto", "python", "accelerate", "deepspeed")
    fixed: Fixed | None = None  # Set if the back end allows only one strategy, launcher and precision.
    trains_base = True  # It trains `model.base`, from which memory and disk are then predicted.
    reads_data = False  # The trainer reads the `data` section.
    obeys_save_total_limit = True  # The trainer deletes its own checkpoints if `save_total_limit` is set.
    knows_it_has_finished = False  # If the trainer is resumed at its last step, it trains no further.
    needs_export = False  # The trainer's checkpoints must be converted, even if there is no residual.
    data_size: DataSize | None = None  # Known once `check_inputs` has prepared the data.

    def __init__(self, job: Job) -> None:
        self.job = job

    @classmethod
    def claims(cls, train: TrainSettings) -> bool:
        """True if the settings ask for this back end."""
        return train.launcher in cls.launchers

    @classmethod
    def validate(cls, model: ModelSettings, data: DataSettings | None, train: TrainSettings) -> None:
        """Raises ValueError for settings that this back end cannot use."""
        if train.megatron.model_dump(exclude_defaults=True):
            raise ValueError("train: the section `megatron` needs `launcher: megatron`")
        cls.refuse_built_in_settings(data, train)
        if model.base is None:
            raise ValueError("model.base is missing: name the model to train")

    @classmethod
    def refuse_built_in_settings(cls, data: DataSettings | None, train: TrainSettings) -> None:
        ours = {f"train.{name}": getattr(train, name) for name in ("freeze", "lora", "start_from")}
        ours["data.replay"] = data and data.replay
        if not cls.reads_data and (named := [name for name, value in ours.items() if value]):
            raise ValueError(
                f"{named[0]} is for the built-in trainer, and train.script would not see it. Remove one of the two"
            )

    @classmethod
    def root_in(cls, output_dir: Path, train: TrainSettings) -> Path:
        """Returns ROOT, the folder in which the trainer saves its checkpoints."""
        return output_dir

    # The plan

    @abstractmethod
    def plan(self, attempt: Attempt, inherited: dict[str, str]) -> LaunchPlan:
        """Returns the command that starts the trainer for one attempt, and the files to write first.

        `inherited` has the environment variables of regraft's own process.
        """

    def place(self) -> Placement:
        return place(self.job, list_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES"), self.fixed)

    @property
    def batch(self) -> Batch:
        return self.job.batch

    @property
    def why_batch_is_fixed(self) -> str | None:
        """The reason why regraft is not allowed to change the trainer's micro-batch, or None if it is allowed to."""
        return self.job.why_batch_is_fixed

    def sequences_a_step(self, placement: Placement, resume: Checkpoint | None) -> int | None:
        """Returns how many sequences each process will train on in a step, or None if that is not known."""
        return None

    def has_new_batch(self, placement: Placement, resume: Checkpoint) -> bool:
        """True if the user has changed the number of sequences in a step since the checkpoint `resume` was saved."""
        return self.sequences_a_step(placement, resume) != sequences_in(resume)

    @property
    def needs_local_base(self) -> bool:
        return self.trains_base

    def prepare(self, resume: Checkpoint | None) -> None:  # noqa: B027  Most have nothing to do.
        """Writes any files that the trainer needs in the run's folder. It is called on node 0, before each start."""

    def tidy(self) -> None:  # noqa: B027
        """Deletes the files that only training needed. It is called on node 0, when training has finished."""

    def describe(self, batch: str, resume: str | None) -> list[str]:
        """Returns the lines about the batch and the starting point that a dry run prints."""
        return [f"batch: {batch}", f"start: {resume or self.job.train.start_from or self.job.base}"]

    # The checks. Preflight turns an error that a check raises into a finding.

    def modules(self, placement: Placement) -> set[str]:
        """Returns the modules that the training environment must have, besides the launcher."""
        return set()

    @property
    def learning_rate(self) -> float:
        """The peak learning rate, or 0 if it is not known."""
        return self.job.number("learning_rate")

    def check_settings(self, placement: Placement, has_retention: bool) -> Iterable[Finding]:
        return ()

    def check_model(self) -> Iterable[Finding]:
        return ()

    def check_inputs(self, restart: bool) -> Iterable[tuple[str, Iterable[Finding]]]:
        """Returns the checks of the trainer's inputs, each as its name and a generator of its findings."""
        return ()

    def check_resume(self, placement: Placement, resume: Checkpoint) -> Iterator[Finding]:
        """Yields the reasons why the run cannot resume from a checkpoint."""
        saved_by, now = resume.process_count, placement.world_size
        if saved_by not in (None, now) and resume.is_sharded_by_zero:
            message = f"{_process_counts(resume, now)}, and ZeRO's shards do not allow that."
            yield Finding(
                "error", "resume", message, f"set train.processes for {saved_by} in all, counted over every node."
            )

    def check_further_training(self, placement: Placement, resume: Checkpoint | None) -> Iterator[Finding]:
        """Yields the problems that matter only if the run still has steps to train after the checkpoint `resume`.

        By default, it checks whether a change in the number of processes would change the global batch.
        """
        saved_by, now = resume and resume.process_count, placement.world_size
        if not (resume and saved_by) or saved_by == now or resume.is_sharded_by_zero:
            return
        counts = _process_counts(resume, now)
        saved, planned = sequences_in(resume), self.sequences_a_step(placement, resume)
        if not (saved and planned):
            fix = "scale the accumulation to match, unless the trainer does."
            yield Finding("warning", "resume", f"{counts}, which may change the global batch.", fix)
        elif (before := saved * saved_by) != planned * now:
            message = f"{counts}, which changes the global batch from {before} to {planned * now} sequences."
            if self.has_new_batch(placement, resume):
                yield Finding("ok", "resume", message)
                return
            settings = " × ".join(BATCH_SETTINGS)
            share = f"make {settings} {before // now}" if before % now == 0 else f"choose a new {settings}"
            yield Finding("error", "resume", message, f"set train.processes for {saved_by} in all, or {share}.")

    def footprint(self) -> Footprint | None:
        """Returns the model's size and the size and number of its checkpoints, for predicting the disk space needed.

        Returns None if the back end trains `model.base`, because the sizes are then predicted from that model.
        """
        return None

    # The log

    def parser(self, started: float) -> Output:
        """Returns the reader of the trainer's log. `started` is when the run began, by `time.monotonic`."""
        return Output(self.job.train.price_per_hour, started, stops_on_nan=self.job.train.stop_on_nan)

    @property
    def printing_node(self) -> int:
        """The node whose trainer prints progress. Silence on any other node is not a stall."""
        return 0

    # The last step

    @property
    def budget(self) -> int | None:
        return self.job.train.tokens

    @cached_property
    def key(self) -> Key:
        """A hash of the base model's name and the data, budget and trainer settings.

        It is stored when training finishes. If it differs later, the settings have changed, and there may be more to
        train.
        """
        job, train = self.job, self.job.train
        # Defaults are left out, so that a release can add a setting without changing the key.
        data = job.data and job.data.model_dump(exclude_defaults=True)
        what = (job.model.base, data, train.args, self.budget, train.script, train.script_args, job.script_settings)
        if job.later_settings:
            return Key(key_of((*what, job.later_settings)))
        return Key(key_of(what), literal_key(what))

    def ends_at(self, checkpoint: Checkpoint) -> bool | None:
        """True if the checkpoint is of the run's last step. Returns None if that cannot be told."""
        return checkpoint.is_end_of_run


def _process_counts(resume: Checkpoint, now: int) -> str:
    return f"{resume.name} was saved by {resume.process_count} and would be resumed by {now} processes"
