"""Describes what a run would do. It writes nothing, downloads no weights, and needs none of the GPUs."""

import os
from contextlib import suppress

from regraft.core.errors import RegraftError
from regraft.core.formatting import few
from regraft.run.claim import SET_ASIDE, plan_start
from regraft.run.stage import stages_of
from regraft.tasks.preflight.request import PreflightRequest
from regraft.train.checks.batch import starting_batch
from regraft.train.launch.backends import backend_of
from regraft.train.launch.session import attempt_for, finished_at, new_job_id


def describe_run(request: PreflightRequest) -> str:
    job, backend = request.job, backend_of(request.job)
    placement, start, model = backend.place(), plan_start(job.root, job.model.base, request.restart), None
    if job.train.auto_tune:
        from regraft.train.checks.model_size import measure_model

        with suppress(RegraftError):
            model = measure_model(job.base, job.train.freeze, job.train.lora)
    batch, why = starting_batch(backend, placement, model, request.restart)
    resume = start.resume.name if start.resume else None
    context = request.context
    described = {stage: line for stage in stages_of(context) if (line := stage.describe(context))}
    lines = [line for stage, line in described.items() if stage.precedes_training]
    lines += [f"train: {placement}", *backend.describe(f"{batch}: {why}" if why else str(batch), resume)]
    if not request.restart and (finished := finished_at(backend)):
        lines.append(f"training has finished, at {finished}, and would not be started")
    if start.in_the_way:
        lines.append(f"moved to {SET_ASIDE}/: {few(checkpoint.name for checkpoint in start.in_the_way)}")
    if request.graft and job.model.grafts:
        origin = job.model.residual or f"{job.model.instruct} minus {job.model.base}"
        lines.append(f"graft: {origin}, at scale {request.graft.scale}, in {request.graft.save_dtype}")
    else:
        lines.append(f"graft: nothing; it only {'trains and exports' if request.graft else 'trains'}")
    lines += [line for stage, line in described.items() if not stage.precedes_training]
    attempt = attempt_for(backend, batch, resume, new_job_id(job), download=False)
    return "\n".join([*lines, str(backend.plan(attempt, dict(os.environ)))])
