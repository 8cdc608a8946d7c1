"""Runs every check. One that fails becomes a finding, and stops no other."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from regraft import hub
from regraft.errors import RegraftError, UsageError, explaining_os_errors
from regraft.estimates.disk import checkpoint_bytes, correction_bytes
from regraft.estimates.workload import ModelSize
from regraft.graft.sources import Source, open_tensors
from regraft.launch.fingerprint import run_fingerprint
from regraft.launch.job import Batch, Job
from regraft.launch.placement import Placement
from regraft.launch.session import finished_at, place_here, remembered_batch
from regraft.merging.work import locate_residual
from regraft.preflight import machine, megatron, method, predictions, publishing, run
from regraft.preflight.batch import starting_batch
from regraft.preflight.deepspeed import check_deepspeed
from regraft.preflight.findings import Finding, Report
from regraft.preflight.model_size import measure_model
from regraft.preflight.request import PreflightRequest
from regraft.publish.owner import Sender
from regraft.retention.plan import FP32_GOES
from regraft.rundir.claim import plan_start
from regraft.training.tokens import load_tokenizer
from regraft.weights.dtypes import SAVE_DTYPES

Check = Callable[[str], AbstractContextManager[None]]  # Turns an error inside it into a finding of that name.


def run_preflight(request: PreflightRequest) -> Report:
    job, settings = request.job, request.settings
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
        report.batch = job.batch
        placement = place_here(job)
        findings += machine.check_gpus(job, placement, settings)
        findings += machine.check_environment(job, placement)
        findings += check_deepspeed(job)
        findings += run.check_arguments(job, placement, request.graft is not None, request.retention is not None)
    findings += method.check_method(job)
    findings += machine.check_thresholds(job, settings)
    findings += machine.check_port(job)
    findings += machine.check_file_system(job.root)
    for url in request.publish.destinations if leads else ():
        with check("publish"):
            findings += publishing.check_destination(
                Sender(job.root, request.publish, run_fingerprint(job)), url, request.restart
            )
    if request.publish.release and leads:
        with check("release"):
            records_undo = bool(request.graft and request.retention and request.retention.undo != "none")
            findings += publishing.check_release(job, request.publish, request.retention is not None, records_undo)
    if leads and not any(each.check == "restore" for each in findings):  # Preflight runs again after a restore.
        with check("resume"):
            findings += run.check_resume(job, placement, plan_start(job.root, job.model.base, request.restart))
    if request.suite and leads:
        with check("evaluate"):
            request.suite.check(job.model, request.graft)
    (_check_megatron if job.train.is_megatron else _check_model_and_data)(request, placement, check, report)
    report.findings = [
        replace(each, level="warning") if each.level == "error" and each.check in settings.only_warn else each
        for each in findings
    ]
    return report


def _check_megatron(request: PreflightRequest, placement: Placement | None, check: Check, report: Report) -> None:
    job, recipe, findings = request.job, request.job.train.megatron, report.findings
    findings += (Finding("error", "config", clash) for clash in megatron.clashes(job))
    findings += megatron.check_files(job)
    with check("tokenizer"):
        findings += megatron.check_tokenizer(recipe)
        findings.append(Finding("ok", "model", "; ".join(megatron.describe(job)) + "."))
    report.batch = (None if request.restart else remembered_batch(job)) or job.batch
    if request.graft and job.model.grafts and job.train.node_rank == 0:
        with check("residual"):
            locate_residual(job.model, request.graft)
            findings += run.check_residual(job, request.graft) if job.model.base else ()
    if job.train.node_rank == 0 and (request.restart or not finished_at(job)):
        with check("predictions"):
            total, _ = megatron.parameters(recipe)
            _predict_disk(request, ModelSize(total), total * megatron.BYTES_A_PARAMETER, recipe.saves, False, report)


def _check_model_and_data(request: PreflightRequest, placement: Placement | None, check: Check, report: Report) -> None:
    job, settings, findings, model = request.job, request.settings, report.findings, None
    leads = job.train.node_rank == 0
    findings += run.check_token(job)
    with check("model"):
        model = measure_model(job.base)
        findings.append(Finding("ok", "model", f"{job.base}: {model.parameters:,} parameters."))
        if not job.train.script:
            load_tokenizer(hub.locate(job.base, weights=False), None)
        if not job.train.script and not job.train.from_scratch:
            open_tensors(Source.locate(job.base), "base")
    if request.graft and model and leads:
        with check("residual"):
            findings += run.check_residual(job, request.graft)
    characters: list[int] = []
    for source in (*job.data.train, *job.data.validation) if job.data and leads and not job.train.script else ():
        with check("data"):
            findings += run.check_source(job, job.data, source, characters)  # type: ignore[arg-type]
    model = model or (ModelSize(settings.parameters) if settings.parameters else None)
    if model and placement:
        with check("predictions"):
            _predict(request, placement, model, _epoch_characters(job, characters), report)


def _epoch_characters(job: Job, characters: list[int]) -> int | None:
    if not job.data or len(characters) < len(job.data.train) + len(job.data.validation):
        return None
    weights = [source.weight or 0 for source in job.data.train]
    return int(characters[0] * sum(weights) / weights[0]) if weights[0] else sum(characters[: len(weights)])


def _predict(
    request: PreflightRequest, placement: Placement, model: ModelSize, characters: int | None, report: Report
) -> None:
    job = request.job
    report.batch, why = starting_batch(job, placement, model, request.restart)
    if why:
        report.findings.append(Finding("ok", "batch", f"{report.batch}: {why}."))
    if finished_at(job) and not request.restart:
        return
    workload = predictions.workload_of(job, placement, model, report.batch)
    report.findings += predictions.check_memory(workload, placement, report.predicted)
    if job.train.node_rank == 0:
        saves = predictions.count_saves(job, workload, characters)
        # Without gathered weights, a graft reads ZeRO's fp32 master weights.
        is_fp32 = workload.weight_bytes == 4 or (workload.zero_stage == 3 and not workload.gathers_weights)
        _predict_disk(request, model, checkpoint_bytes(workload), saves, is_fp32, report)


def _predict_disk(
    request: PreflightRequest, model: ModelSize, one: int, saves: int | None, is_fp32: bool, report: Report
) -> None:
    graft = (
        model.parameters * SAVE_DTYPES[request.graft.save_dtype].size + model.side_file_bytes if request.graft else 0
    )
    undo = request.retention.undo if request.retention and graft else "none"
    record = correction_bytes(model.parameters, float(is_fp32), undo) + (0 if undo == "none" else model.side_file_bytes)
    if is_fp32 and undo == "rounded":
        report.findings.append(Finding("ok", "undo", f"{FP32_GOES}."))
    report.findings += predictions.check_disk(
        request.job, one, graft, record, saves, request.retention, report.predicted
    )
    peak = report.predicted["peak_disk_bytes"]
    report.findings += predictions.check_disk_threshold(peak, request.settings.min_free_disk_gb)
