"""Checks of the run itself: its settings, where it resumes, its data, and whether the residual fits."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from regraft import hub
from regraft.formatting import counted, few, size_text
from regraft.graft.plan import plan_graft, why_swapped
from regraft.graft.settings import GraftSettings
from regraft.graft.sources import Source
from regraft.launch.job import Job
from regraft.launch.placement import Placement
from regraft.layouts.trainer import TrainerCheckpoint
from regraft.merging.work import locate_residual
from regraft.preflight import megatron
from regraft.preflight.findings import Finding
from regraft.rundir.claim import SET_ASIDE, Start
from regraft.training.arguments import checked_arguments
from regraft.training.records import Messages, files_of, read_records
from regraft.training.settings import DataSettings, DataSource
from regraft.training.tokens import conversation, load_tokenizer

_BAD_RECORDS_SHOWN = 10
_HUB_RECORDS_READ = 1000
_CONVERSATIONS_TRIED = 200


def check_arguments(job: Job, placement: Placement, grafts: bool, has_retention: bool) -> Iterator[Finding]:
    limit = job.argument("save_total_limit")
    if job.train.script:
        if limit and grafts:
            message = f"your script has save_total_limit: {limit}, so it deletes whole checkpoints, grafts and all."
            yield Finding("warning", "rotation", message, "unset it, and add a `retention` section.")
        theirs = job.argument("output_dir")
        if isinstance(theirs, str) and Path(job.train.working_dir or "", theirs).resolve() != job.root.resolve():
            message = f"{job.train.script_config} has output_dir {theirs}, and regraft watches {job.root}."
            yield Finding("warning", "files", message, "make the two the same.")
        return
    checked_arguments(job.train.args)
    if limit and job.model.grafts and not has_retention:
        message = "save_total_limit never reaches the trainer, and alone it deletes nothing in a run that grafts."
        yield Finding("warning", "rotation", message, "add `retention: {}` to free space as grafts are verified.")
    if job.switch("save_only_model"):
        yield Finding("warning", "resume", "with save_only_model, no checkpoint can be resumed.", "unset it.")
    if job.accelerate.get("distributed_type") == "FSDP":
        yield Finding("error", "config", "the built-in trainer does not use FSDP.", "set train.strategy: zero3.")
    if placement.precision == "fp16" and job.train.weights_dtype == "bf16" and not placement.zero_stage:
        yield Finding("error", "config", "fp16 mixed precision needs fp32 weights.", "drop train.weights_dtype.")


def check_resume(job: Job, placement: Placement | None, start: Start) -> Iterator[Finding]:
    resume = start.resume
    where = f"resumes from {resume.name}" if resume else "starts from the base model"
    yield Finding("ok", "resume", f"{job.root} has {counted(start.count, 'checkpoint')}; training {where}.")
    if start.in_the_way:
        yield Finding(
            "warning", "resume", f"{few(each.name for each in start.in_the_way)} will be moved to {SET_ASIDE}/."
        )
    if resume and job.train.is_megatron:
        yield from megatron.check_resume(job, resume)
    if not isinstance(resume, TrainerCheckpoint) or placement is None:
        return
    if job.train.script and not any("{resume}" in word for word in job.train.script_args):
        message = f"train.script_args has no {{resume}}, so your script must itself resume from {resume.name}."
        yield Finding("warning", "resume", message, "pass {resume}, or read the variable REGRAFT_RESUME.")
    saved_by, now = resume.process_count, placement.world_size
    counts = f"{resume.name} was saved by {saved_by} and would be resumed by {now} processes"
    if resume.is_sharded_by_zero != bool(placement.zero_stage) and not job.train.script:
        saved_with = "with" if resume.is_sharded_by_zero else "without"
        message = f"{resume.name} was saved {saved_with} ZeRO, and {placement.strategy} cannot load its optimizer."
        yield Finding("error", "resume", message, "keep the strategy, or pass --restart.")
    elif saved_by != now and resume.is_sharded_by_zero:
        yield Finding("error", "resume", f"{counts}, and ZeRO's shards do not allow that.", f"train in {saved_by}.")
    elif saved_by != now:
        yield Finding(
            "warning", "resume", f"{counts}, which changes the global batch.", "scale the accumulation to match."
        )


def check_token(job: Job) -> Iterator[Finding]:
    from huggingface_hub import get_token

    if hub.is_hub_id(job.base) and not (os.environ.get("HF_TOKEN") or get_token()):
        yield Finding(
            "warning",
            "model",
            f"{job.base} comes from the hub, and HF_TOKEN is not set.",
            "set it if the model is gated or private.",
        )


def check_residual(job: Job, settings: GraftSettings) -> Iterator[Finding]:
    """Plans a graft onto the base, which has the shapes that every checkpoint will have."""
    residual_source = locate_residual(job.model, settings)
    if (swapped := why_swapped(residual_source.by_role())) and not settings.allow_unrelated:
        yield Finding(
            "error", "residual", swapped, "exchange model.base and model.instruct, or set graft.allow_unrelated."
        )
        return
    plan = plan_graft(Source.locate(job.base), residual_source, settings.options())
    yield Finding("ok", "residual", f"it fits the model; each graft takes {size_text(plan.size)}.")
    for warning in plan.report.warnings:
        yield Finding("warning", "residual", warning)


def check_source(job: Job, data: DataSettings, source: DataSource, characters: list[int]) -> Iterator[Finding]:
    """Reads every record of a local source, and appends its length to `characters` if it read them all."""
    is_local = bool(files_of(source))
    good = bad = length = 0
    conversations: list[tuple[str, Messages]] = []
    for record in islice(read_records(source, data, streaming=True), None if is_local else _HUB_RECORDS_READ):
        if record.content is None:
            bad += 1
            yield Finding("error", "data", f"{record.place}: {record.problem}.")
            if bad == _BAD_RECORDS_SHOWN:
                yield Finding("error", "data", f"{source.path}: not read past its first {bad} bad records.")
                return
            continue
        good, length = good + bool(record.content), length + len(str(record.content))
        if isinstance(record.content, list) and len(conversations) < _CONVERSATIONS_TRIED:
            conversations.append((record.place, record.content))
    if not good and not bad:
        yield Finding("error", "data", f"{source.path}: holds no text.", "check the file.")
    elif not bad:
        read = counted(good, "record") if is_local else f"its first {counted(good, 'record')}"
        yield Finding("ok", "data", f"{source.path}: {read}, {length:,} characters.")
        characters += [length] * is_local
    if conversations:
        chat_source = job.model.chat_source
        tokenizer = load_tokenizer(
            hub.locate(job.base, weights=False), hub.locate(chat_source, weights=False) if chat_source else None
        )
        cut = sum(not any(conversation(*each, tokenizer, data.max_length)["scored"][1:]) for each in conversations)
        if cut:
            share = f"{cut} of its first {len(conversations)} conversations"
            message = f"{source.path}: {share} are cut before the assistant speaks, and are skipped."
            yield Finding("warning", "data", message, "raise data.max_length.")
