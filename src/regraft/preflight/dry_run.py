"""What a run would do. Writes nothing, downloads no weights, and needs none of the GPUs."""

import json
import os
from contextlib import suppress

from regraft.errors import RegraftError, UsageError
from regraft.formatting import few
from regraft.launch.plan import plan_launch
from regraft.launch.session import attempt_for, finished_at, new_job_id, place_here
from regraft.preflight import megatron
from regraft.preflight.batch import starting_batch
from regraft.preflight.request import PreflightRequest
from regraft.rundir.claim import SET_ASIDE, plan_start


def describe_run(request: PreflightRequest) -> str:
    job = request.job
    placement, start, model = place_here(job), plan_start(job.root, job.model.base, request.restart), None
    if job.train.auto_tune:
        from regraft.preflight.model_size import measure_model

        with suppress(RegraftError):
            model = measure_model(job.base)
    batch, why = starting_batch(job, placement, model, request.restart)
    resume = start.resume.name if start.resume else None
    lines = [f"train: {placement}"]
    if not job.train.is_megatron:
        lines += [f"batch: {batch}" + (f": {why}" if why else ""), f"start: {resume or job.base}"]
    elif clashes := list(megatron.clashes(job)):
        raise UsageError("\n  ".join(["Megatron would refuse this:", *clashes]))
    else:
        lines += [*megatron.describe(job), f"start: {resume or job.train.megatron.pretrained or 'from scratch'}"]
    if not request.restart and (finished := finished_at(job)):
        lines.append(f"training has finished, at {finished}, and would not be started")
    if start.in_the_way:
        lines.append(f"moved to {SET_ASIDE}/: {few(each.name for each in start.in_the_way)}")
    origin = job.model.residual or f"{job.model.instruct} minus {job.model.base}"
    graft = request.graft
    lines.append(
        f"graft: {origin}, at scale {graft.scale}, in {graft.save_dtype}"
        if graft and job.model.grafts
        else "graft: nothing; it only trains" + " and exports" * bool(graft)
    )
    if uploads := request.publish.model_dump(exclude_defaults=True):
        lines.append(f"publish: {json.dumps(uploads)}")
    lines.append(f"clean up: {request.retention.model_dump_json() if request.retention else 'nothing is deleted'}")
    return "\n".join(
        [*lines, str(plan_launch(attempt_for(job, batch, resume, new_job_id(job), download=False), dict(os.environ)))]
    )
