"""Checks of the run itself: where it resumes, its learning rate, and whether the residual fits its model."""

from collections.abc import Iterator

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.core.findings import Finding
from regraft.core.formatting import counted, few, size_text
from regraft.graft.ancestry import why_swapped
from regraft.graft.plan import plan_graft
from regraft.graft.settings import GraftSettings
from regraft.graft.sources import Source
from regraft.inference.devices import LARGE
from regraft.run.claim import SET_ASIDE, Start
from regraft.tasks.preflight.request import PreflightRequest
from regraft.train.estimates.workload import ModelSize
from regraft.train.launch.backends.base import Backend
from regraft.train.launch.job import Job
from regraft.train.launch.placement import Placement
from regraft.train.launch.session import finished_at
from regraft.train.launch.starting import locate_start

_HIGHEST_USUAL_RATE = 1e-2


def check_resume(backend: Backend, placement: Placement | None, start: Start) -> Iterator[Finding]:
    job, resume = backend.job, start.resume
    where = f"resumes from {resume.name}" if resume else f"starts from {job.train.start_from or 'the base model'}"
    yield Finding("ok", "resume", f"{job.root} has {counted(start.count, 'checkpoint')}; training {where}.")
    if start.in_the_way:
        yield Finding(
            "warning",
            "resume",
            f"{few(checkpoint.name for checkpoint in start.in_the_way)} will be moved to {SET_ASIDE}/.",
        )
    if resume and placement:
        yield from backend.check_resume(placement, resume)
    if placement and not (resume and finished_at(backend)):
        yield from backend.check_further_training(placement, resume)


def check_rotation(backend: Backend, request: PreflightRequest) -> Iterator[Finding]:
    """Yields an error if the user's training script would delete checkpoint folders with the grafts inside them."""
    job = backend.job
    limit = str(job.script_option("save_total_limit") or job.argument("save_total_limit"))
    rotates = backend.obeys_save_total_limit and limit.isdecimal() and int(limit) > 0
    if rotates and request.graft and not request.out and (request.restart or not finished_at(backend)):
        message = f"your script has save_total_limit {limit}, so it would delete checkpoints with the grafts in them."
        fix = (
            "set merge.out to a folder for the grafts. Or remove the limit from the script's settings and from "
            "train.args, and add a `retention` section to free the space."
        )
        yield Finding("error", "rotation", message, fix)


def check_learning_rate(backend: Backend) -> Iterator[Finding]:
    if (rate := backend.learning_rate) > _HIGHEST_USUAL_RATE:
        digits, _, exponent = f"{rate:e}".partition("e")
        fix = f"did you mean {float(digits):g}e-{int(exponent)}?" if rate >= 10 else "most runs take 1e-5 to 3e-4."
        yield Finding("warning", "learning-rate", f"a learning rate of {rate:g} is likely to ruin the model.", fix)


def check_cpu_is_meant(job: Job, placement: Placement, model: ModelSize | None) -> Iterator[Finding]:
    """Warns if training falls to the CPU unasked, unless the model is small enough for that to be usual."""
    if not placement.on_gpu and job.train.device == "auto" and not (model and model.parameters <= LARGE):
        message = "no GPU was found, so training runs on the CPU."
        yield Finding("warning", "gpus", message, "if you mean to train on the CPU, set train.device: cpu.")


def check_residual(job: Job, settings: GraftSettings, restart: bool) -> Iterator[Finding]:
    """Checks that the residual fits the model, by planning a graft onto the weights that training starts from.

    Every checkpoint will have the same shapes and the same ancestry as those weights.
    """
    residual_source = job.model.locate(settings, may_be_direct=True)
    if (swapped := why_swapped(residual_source.by_role())) and not settings.allow_unrelated:
        yield Finding(
            "error", "residual", swapped, "exchange model.base and model.instruct, or set graft.allow_unrelated."
        )
        return
    is_later_start = job.train.start_from and (restart or not find_checkpoints(job.root))
    plan = plan_graft(
        locate_start(job) if is_later_start else Source.locate(job.base), residual_source, settings.options()
    )
    yield Finding("ok", "residual", f"the residual fits the model; each graft takes {size_text(plan.size)}.")
    for warning in plan.report.warnings:
        yield Finding("warning", "residual", warning)
