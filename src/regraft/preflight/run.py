"""Checks of the run itself: where it resumes, and whether the residual fits."""

import os
from collections.abc import Iterator

from regraft import hub
from regraft.findings import Finding
from regraft.formatting import counted, few, size_text
from regraft.graft.ancestry import why_swapped
from regraft.graft.plan import plan_graft
from regraft.graft.settings import GraftSettings
from regraft.graft.sources import Source
from regraft.launch.backends.base import Backend
from regraft.launch.job import Job
from regraft.launch.placement import Placement
from regraft.rundir.claim import SET_ASIDE, Start


def check_resume(backend: Backend, placement: Placement | None, start: Start) -> Iterator[Finding]:
    job, resume = backend.job, start.resume
    where = f"resumes from {resume.name}" if resume else "starts from the base model"
    yield Finding("ok", "resume", f"{job.root} has {counted(start.count, 'checkpoint')}; training {where}.")
    if start.in_the_way:
        yield Finding(
            "warning", "resume", f"{few(each.name for each in start.in_the_way)} will be moved to {SET_ASIDE}/."
        )
    if resume and placement:
        yield from backend.check_resume(placement, resume)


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
    residual_source = job.model.locate(settings)
    if (swapped := why_swapped(residual_source.by_role())) and not settings.allow_unrelated:
        yield Finding(
            "error", "residual", swapped, "exchange model.base and model.instruct, or set graft.allow_unrelated."
        )
        return
    plan = plan_graft(Source.locate(job.base), residual_source, settings.options())
    yield Finding("ok", "residual", f"it fits the model; each graft takes {size_text(plan.size)}.")
    for warning in plan.report.warnings:
        yield Finding("warning", "residual", warning)
