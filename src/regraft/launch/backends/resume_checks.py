"""The settings that have changed since the built-in trainer saved, and that it would not use."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from regraft.data.settings import DataSettings
from regraft.findings import Finding
from regraft.formatting import few
from regraft.launch.job import Job
from regraft.layouts.checkpoint import Checkpoint
from regraft.rundir.attempts import read_attempts
from regraft.rundir.run_file import read_run_settings

# Trainer takes these from the optimizer's state and the saved generators, and the seeds have fixed the data's order.
_SAVED = ("optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "seed", "data_seed")
_BUDGETS = ("max_steps", "num_train_epochs")
_SCHEDULE = ("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm")
_ANOTHER_RUN = "put it back, or go on in a new output_dir with train.start_from."


def check_changes(job: Job, resume: Checkpoint) -> Iterator[Finding]:
    stored = read_run_settings(job.root)
    if not (train := stored.get("train")) or train.get("script"):
        return
    now, before = _in_force(job.train.model_dump(mode="json")), _in_force(train)
    changed = {name: f"{name} was {before[name]}, and is {now[name]}" for name in now if before[name] != now[name]}
    if not now["train.start_from"]:  # A run that has begun needs it no more.
        changed.pop("train.start_from", None)
    is_extended = not changed.keys().isdisjoint(["train.tokens", *(f"train.args.{name}" for name in _BUDGETS)])
    if resume.is_end_of_run and not is_extended:
        if idle := [*changed.values(), *_changed_data(job, stored.get("data"))]:
            message = f"the run has finished, at {resume.name}, so nothing would be trained with this: {few(idle, 8)}."
            yield Finding("error", "resume", message, _ANOTHER_RUN)
        elif has_same_data(job) is False:
            message = (
                f"the files of data.train have changed since the run finished, and {resume.name} has not seen that."
            )
            yield Finding("warning", "resume", message, "go on in a new output_dir with train.start_from.")
        return
    fixed = ["train.start_from", "train.from_scratch", *(f"train.args.{name}" for name in _SAVED)]
    fixed += [f"train.args.{name}" for name in _SCHEDULE[:-1]] if "scheduler" in job.deepspeed else []
    for name in (each for each in fixed if each in changed):
        yield Finding("error", "resume", f"{changed[name]}, which a run that resumes cannot change.", _ANOTHER_RUN)
    if used := [text for name, text in changed.items() if name not in fixed]:
        yield Finding("ok", "resume", f"from {resume.name} on, these apply: {few(used, 8)}.")


def _in_force(train: dict[str, Any]) -> dict[str, Any]:
    """With TrainingArguments' defaults, so that spelling one out is no change."""
    from transformers import TrainingArguments

    from regraft.training.arguments import checked_arguments

    names = (*_SAVED, *_BUDGETS, *_SCHEDULE)
    given = checked_arguments({name: value for name, value in train.get("args", {}).items() if name in names})
    values = {name: given.get(name, getattr(TrainingArguments, name, None)) for name in names}
    own = {f"train.{name}": train.get(name) or None for name in ("tokens", "start_from", "from_scratch")}
    return own | {f"train.args.{name}": getattr(value, "value", value) for name, value in values.items()}


def _changed_data(job: Job, stored: Any) -> Iterator[str]:
    try:
        before = DataSettings.model_validate(stored, context=job.root)
    except ValidationError:
        return
    for name in ("train", "max_length", "replay"):
        if getattr(before, name) != getattr(job.data, name) and not (name == "train" and has_same_data(job)):
            yield f"data.{name} has changed"


def has_same_data(job: Job) -> bool | None:
    """By content, wherever it lies. None if the run has no record of it."""
    from regraft.launch.fingerprint import run_fingerprint  # It imports the back ends.

    recorded = [each.fingerprints.get("data.train") for each in read_attempts(job.root)]
    return recorded[-1] == str(run_fingerprint(job).get("data.train")) if recorded and recorded[-1] else None
