"""Finds the settings changed since the built-in trainer's last checkpoint, and refuses any that it would ignore."""

import math
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.core.findings import Finding
from regraft.core.formatting import few
from regraft.core.keys import fits
from regraft.data.edits import is_edited
from regraft.data.settings import DataSettings
from regraft.run.attempts import leading_to, read_attempts
from regraft.run.run_file import read_run_settings
from regraft.train.builtin.lora import LoraSettings
from regraft.train.launch.fingerprint import essentials, job_fingerprint, texts_fingerprint
from regraft.train.launch.job import Job

# A resumed Trainer takes these from the saved optimizer and random state. The seeds have also fixed the order of the
# data.
_SAVED = ("optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "seed", "data_seed")
_BUDGETS = ("max_steps", "num_train_epochs")
_SCHEDULE = ("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm")
_ANOTHER_RUN = "put the earlier value back, or go on in a new output_dir with train.start_from."
_FINISHED = "undo the change, raise the budget, or go on in a new output_dir with train.start_from."
_BATCH = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}  # With Trainer's defaults.


def check_changes(job: Job, resume: Checkpoint, processes: int) -> Iterator[Finding]:
    """Compares the current settings with those that the checkpoint `resume` was trained with.

    Yields an error for each change that the resumed trainer would ignore, and one note of the changes that will apply.
    """
    attempts = leading_to(resume.step, read_attempts(job.root))
    stored = attempts[-1].settings if attempts else read_run_settings(job.root)
    if (train := stored.get("train")) is None or train.get("script"):
        return
    now, before = _in_force(job.train.model_dump(mode="json")), _in_force(train)
    changed = {name: f"{name} was {before[name]}, and is {now[name]}" for name in now if before[name] != now[name]}
    if not now["train.start_from"]:  # A run that has begun no longer needs `start_from`.
        changed.pop("train.start_from", None)
    if resume.is_end_of_run and not _is_extended(before, now, resume):
        unused = [*changed.values(), *_changed_training(job, train, (resume.process_count or processes, processes))]
        unused += _changed_data(job, stored, attempts[-1].fingerprints if attempts else {})
        if unused:
            message = (
                f"the run has finished, at {resume.name}, "
                f"so nothing would be trained with these changes: {few(unused, 8)}."
            )
            yield Finding("error", "resume", message, _FINISHED)
        return
    fixed = ["train.start_from", "train.from_scratch", "train.lora", *(f"train.args.{name}" for name in _SAVED)]
    fixed += [f"train.args.{name}" for name in _SCHEDULE[:-1]] if "scheduler" in job.deepspeed else []
    for name in (name for name in fixed if name in changed):
        yield Finding("error", "resume", f"{changed[name]}, which a run that resumes cannot change.", _ANOTHER_RUN)
    if used := [text for name, text in changed.items() if name not in fixed]:
        yield Finding("ok", "resume", f"from {resume.name} on, these changed settings apply: {few(used, 8)}.")


def _in_force(train: dict[str, Any]) -> dict[str, Any]:
    """Returns the `train` settings that matter on resuming, with defaults filled in, for comparing two configs."""
    from transformers import TrainingArguments

    from regraft.train.builtin.arguments import checked_arguments

    names = (*_SAVED, *_BUDGETS, *_SCHEDULE)
    given = checked_arguments({name: value for name, value in train.get("args", {}).items() if name in names})
    values = {name: given.get(name, getattr(TrainingArguments, name, None)) for name in names}
    own = {f"train.{name}": train.get(name) or None for name in ("tokens", "start_from", "from_scratch")}
    own["train.lora"] = None if train.get("lora") is None else LoraSettings.model_validate(train["lora"]).in_force()
    return own | {f"train.args.{name}": getattr(value, "value", value) for name, value in values.items()}


def _is_extended(before: dict[str, Any], now: dict[str, Any], resume: Checkpoint) -> bool:
    """True if the current `max_steps`, `train.tokens` or `num_train_epochs` may go past a finished run's last step."""
    tokens, steps, epochs = "train.tokens", "train.args.max_steps", "train.args.num_train_epochs"
    if now[steps] > 0:
        return bool(now[steps] > (resume.step or 0))
    if now[tokens]:
        return bool(now[tokens] > (before[tokens] or 0))
    return bool(before[tokens] or before[steps] > 0 or now[epochs] > before[epochs])


def _changed_training(job: Job, before: dict[str, Any], processes: tuple[int, int]) -> Iterator[str]:
    """Yields a message for each `train` setting that differs from `before` and would have given other weights.

    The optimizer's settings, the seeds and the learning-rate schedule are left out, because the caller compares those.
    """
    from transformers import TrainingArguments

    both = before.get("args", {}), job.train.model_dump(mode="json")["args"]
    for name in sorted({name for args in both for name, _ in essentials(args)} - {*_SAVED, *_SCHEDULE}):
        was, is_now = (args.get(name, getattr(TrainingArguments, name, None)) for args in both)
        if was != is_now:
            yield f"train.args.{name} was {was}, and is {is_now}"
    was, is_now = (math.prod(int(args.get(name, usual)) for name, usual in _BATCH.items()) for args in both)
    if was != is_now and was * processes[0] != is_now * processes[1]:
        yield f"the global batch was {was * processes[0]}, and is {is_now * processes[1]}"
    if before.get("weights_dtype", "fp32") != job.train.weights_dtype:
        yield "train.weights_dtype has changed"


def _changed_data(job: Job, stored: dict[str, Any], recorded: dict[str, str]) -> Iterator[str]:
    """Yields a message for each way in which the training data or its settings have changed since the last attempt.

    `recorded` has the hashes of the data that the last attempt was trained on. regraft 0.1 stored none.
    """
    try:
        before = DataSettings.model_validate(stored.get("data"), context=job.root)
    except ValidationError:
        return
    assert job.data
    now = job_fingerprint(job, reads_data=True)
    if not (
        fits(now["data.train"], recorded["data.train"]) if "data.train" in recorded else before.train == job.data.train
    ):
        yield "the content of data.train has changed"
    for name in sorted(DataSettings.model_fields.keys() - {"train", "validation", "replay"}):
        if getattr(before, name) != getattr(job.data, name):
            yield f"data.{name} has changed"
    if (before.replay and before.replay.share) != (job.data.replay and job.data.replay.share):
        yield "data.replay has changed"
    if recorded and now.get("synthesize") != recorded.get("synthesize"):
        yield "synthesize has changed"
    for name, content in texts_fingerprint(job).items():
        if content != recorded[name] if name in recorded else is_edited(job.root, name):
            yield f"{name} has changed"
