"""Runs every check of preflight. An error in one check becomes a finding, and the other checks still run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache, partial

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.core.errors import RegraftError, UsageError, explaining_os_errors
from regraft.core.findings import Finding
from regraft.inference.devices import visible_gpus
from regraft.run.claim import plan_start
from regraft.run.stage import Outlook, stages_of
from regraft.tasks.preflight import run
from regraft.tasks.preflight.disk import DiskForecast, check_disk, check_upload
from regraft.tasks.preflight.report import Report
from regraft.tasks.preflight.request import PreflightRequest
from regraft.tasks.preflight.timing import Timing
from regraft.train.checks import machine, method, predictions
from regraft.train.checks.batch import starting_batch
from regraft.train.checks.deepspeed import check_deepspeed
from regraft.train.checks.environment import check_environment
from regraft.train.checks.model_size import measure_model
from regraft.train.estimates.cards import GPUS_A_NODE, Machine, card_like
from regraft.train.estimates.cpu import this_cpu
from regraft.train.estimates.workload import ModelSize
from regraft.train.launch.backends import backend_of, run_fingerprint
from regraft.train.launch.backends.base import Backend
from regraft.train.launch.fingerprint import base_unless_moved
from regraft.train.launch.job import Batch, Job
from regraft.train.launch.placement import Placement
from regraft.train.launch.session import finished_at

Check = Callable[[str], AbstractContextManager[None]]  # Turns an error inside it into a finding of that name.


def run_preflight(request: PreflightRequest) -> Report:
    job, settings, backend = request.job, request.settings, backend_of(request.job)
    leads = job.train.node_rank == 0
    report = Report(Batch(1, 1, False))
    findings = report.findings

    @contextmanager
    def check(name: str) -> Iterator[None]:
        try:
            with explaining_os_errors(name):
                yield
        except RegraftError as error:
            is_usage = isinstance(error, UsageError)
            messages = str(error).splitlines() if is_usage else [str(error)]
            findings.extend(Finding("error", "config" if is_usage else name, message) for message in messages)

    placement = None
    with check("config"):
        report.batch = backend.batch
        placement = backend.place()
        findings += machine.check_gpus(job, placement, settings)
        findings += check_environment(backend, placement)
        findings += check_deepspeed(job)
        findings += backend.check_settings(placement, request.retention is not None)
        findings += run.check_rotation(backend, request)
    findings += method.check_method(job)
    findings += run.check_learning_rate(backend)
    findings += machine.check_thresholds(job, settings)
    findings += machine.check_port(job)
    findings += machine.check_file_system(job.root)
    context, fingerprint = request.context, cache(partial(run_fingerprint, job))
    outlook = Outlook(request.restart, job.root, _inputs_of(job), fingerprint)
    for stage in stages_of(context) if leads else ():
        with check(stage.check_name):
            stage.check_settings(context)
            findings += stage.check(context, outlook)
    if leads and not any(finding.check == "restore" for finding in findings):  # Preflight runs again after a restore.
        with check("resume"):
            findings += run.check_resume(
                backend, placement, plan_start(job.root, base_unless_moved(job), request.restart)
            )
    _check_model_and_data(request, backend, placement, check, report)
    report.findings = [
        replace(finding, level="warning")
        if finding.level == "error" and finding.check in settings.only_warn
        else finding
        for finding in dict.fromkeys(findings)  # Two stages may meet the same fault.
    ]
    return report


def _inputs_of(job: Job) -> list[str]:
    data = [source.path for source in job.data.train] if job.data else []
    return [path for path in (*job.model.model_dump().values(), job.train.script, *data) if path]


def _check_model_and_data(
    request: PreflightRequest, backend: Backend, placement: Placement | None, check: Check, report: Report
) -> None:
    job, findings, model = request.job, report.findings, None
    with check("model"):
        if backend.trains_base:
            model = measure_model(job.base, job.train.freeze, job.train.lora)
            findings.append(Finding("ok", "model", f"{job.base}: {model.parameters:,} parameters."))
        findings += backend.check_model()
    if placement:
        findings += run.check_cpu_is_meant(job, placement, model)
    if request.graft and job.model.grafts and job.train.node_rank == 0 and (model or not backend.trains_base):
        with check("residual"):
            job.model.locate(request.graft, may_be_direct=True)
            findings += run.check_residual(job, request.graft, request.restart) if job.model.base else ()
    for name, found in backend.check_inputs(request.restart):
        with check(name):
            findings += found
    model = model or (ModelSize(request.settings.parameters) if request.settings.parameters else None)
    if placement:
        with check("predictions"):
            _predict(request, backend, placement, model, report)


def _predict(
    request: PreflightRequest, backend: Backend, placement: Placement, model: ModelSize | None, report: Report
) -> None:
    job, request = request.job, request.placed(placement)
    report.batch, why = starting_batch(backend, placement, model, request.restart)
    if why:
        report.findings.append(Finding("ok", "batch", f"{report.batch}: {why}."))
    if finished_at(backend) and not request.restart:
        return
    if job.train.node_rank == 0 and (known := backend.footprint()):
        _add(DiskForecast(request, ModelSize(known.parameters), known.checkpoint_bytes, known.saves), report)
    if model is None or not backend.trains_base:
        return
    workload = predictions.workload_of(job, placement, model, report.batch)
    report.findings += predictions.check_memory(workload, placement, report.predicted)
    if job.train.node_rank == 0:
        data = backend.data_size
        disk = DiskForecast.of(request, workload, predictions.count_saves(job, workload, data and data.sequences))
        _add(disk, report)
        timing_on = partial(Timing, workload=workload, batch=report.batch, data=data, disk=disk)
        if not request.has_synthesized and (placement.gpus or not placement.on_gpu):
            is_new = request.restart or not find_checkpoints(job.root)
            if is_new:
                card = card_like(placement.gpus[0]) if placement.on_gpu else None
                here = Machine(placement.world_size, card) if card else this_cpu(model.parameters)
                report.findings.append(Finding("ok", "time", f"{timing_on(here)}."))
            report.findings += _check_models_fit(timing_on, has_texts=not is_new)


def _check_models_fit(timing_on: Callable[[Machine], Timing], *, has_texts: bool) -> Iterator[Finding]:
    """Yields an error for each stage whose model fits no GPU. A run that has its texts needs no generator."""
    if gpus := visible_gpus():
        for stage, message in timing_on(Machine(min(len(gpus), GPUS_A_NODE), card_like(gpus[0]))).too_large():
            if not (has_texts and stage == "synthesize"):
                key = "synthesize.device" if stage == "synthesize" else "evaluate.device"
                fix = f"use a larger machine, leave that stage out, or set {key}: cpu, where it may take days."
                yield Finding("error", "gpu-memory", message, fix)


def _add(forecast: DiskForecast, report: Report) -> None:
    report.findings += [*check_disk(forecast), *check_upload(forecast)]
    report.predicted |= forecast.figures
