"""The back end for the built-in trainer, `regraft.train.builtin.entry`."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.core import hub
from regraft.core.errors import InputError, RegraftError
from regraft.core.findings import Finding
from regraft.data.settings import TOKEN_CACHE, DataSettings
from regraft.data.tokenizer import load_tokenizer
from regraft.graft.model_config import setting
from regraft.graft.settings import ModelSettings
from regraft.graft.sources import Source, open_tensors
from regraft.run.attempts import leading_to, read_attempts
from regraft.run.run_file import read_run_settings
from regraft.train.builtin.freezing import frozen_in
from regraft.train.builtin.lora import adapted_layers
from regraft.train.builtin.spec import TrainerSpec
from regraft.train.launch.attempt import Attempt
from regraft.train.launch.backends.base import Backend, sequences_in
from regraft.train.launch.backends.data_checks import findings_in, size_of, survey
from regraft.train.launch.backends.resume_checks import check_changes
from regraft.train.launch.installed import release_of, versions
from regraft.train.launch.job import Job
from regraft.train.launch.placement import Placement, weights_dtype
from regraft.train.launch.plan import LaunchPlan, plan_launch
from regraft.train.launch.settings import TrainSettings
from regraft.train.launch.starting import START, check_start, write_start

_DTYPES: dict[str, Literal["bfloat16", "float16", "float32"]] = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
}


class BuiltInBackend(Backend):
    """Trains `model.base` on the `data` section, with transformers' Trainer."""

    reads_data = True
    obeys_save_total_limit = False
    knows_it_has_finished = True

    @classmethod
    def validate(cls, model: ModelSettings, data: DataSettings | None, train: TrainSettings) -> None:
        super().validate(model, data, train)
        if data is None:
            raise ValueError("data.train is missing: name the data, or your own trainer as train.script")

    def plan(self, attempt: Attempt, inherited: dict[str, str]) -> LaunchPlan:
        path = attempt.folder / "trainer.json"
        files = {path: _spec(attempt).model_dump_json(indent=2) + "\n"}
        return plan_launch(attempt, inherited, ["-m", "regraft.train.builtin.entry", str(path)], files, self.job.root)

    def sequences_a_step(self, placement: Placement, resume: Checkpoint | None) -> int:
        """Returns how many sequences each process will train on in a step.

        A resumed run keeps its global batch, in any number of processes that can share that batch evenly.
        """
        saved = resume and (sequences_in(resume) or 0) * (resume.process_count or 0)
        if not (resume and saved) or self.why_batch_is_fixed or self.has_new_batch(placement, resume):
            return self.batch.sequences
        return self.batch.sequences if saved % placement.world_size else saved // placement.world_size

    def has_new_batch(self, placement: Placement, resume: Checkpoint) -> bool:
        """True if the batch settings differ from those of the attempt that saved `resume`.

        The checkpoint's own batch cannot tell, because regraft may have rescaled it for another number of processes.
        """
        attempts = leading_to(resume.step, read_attempts(self.job.root))
        stored = attempts[-1].settings.get("train", {}) if attempts else None
        if stored is None or stored.get("script"):
            return self.batch.sequences != sequences_in(resume)
        then = replace(self.job, train=self.job.train.model_copy(update={"args": stored.get("args", {})}))
        return self.batch.sequences != then.batch.sequences

    def prepare(self, resume: Checkpoint | None) -> None:
        if self.job.train.start_from and not resume:
            write_start(self.job)

    def tidy(self) -> None:
        shutil.rmtree(self.job.root / START, ignore_errors=True)

    def modules(self, placement: Placement) -> set[str]:
        lora, trackers = self.job.train.lora, {"tensorboard", "wandb"} & self.job.trackers
        for_adapters = set() if lora is None else {"peft", "bitsandbytes"} if lora.quantize else {"peft"}
        return {"regraft"} | trackers | for_adapters

    def check_settings(self, placement: Placement, has_retention: bool) -> Iterator[Finding]:
        from regraft.train.builtin.arguments import checked_arguments  # Imported late, because it imports transformers.

        job = self.job
        checked_arguments(job.train.args)
        if job.argument("save_total_limit") and job.model.grafts and not has_retention:
            message = (
                "save_total_limit is not passed to the trainer, and deletes nothing by itself in a run that grafts."
            )
            yield Finding("warning", "rotation", message, "add `retention: {}` to free space as grafts are verified.")
        if job.switch("save_only_model"):
            yield Finding(
                "warning",
                "resume",
                "with save_only_model, no checkpoint can be resumed.",
                "remove train.args.save_only_model.",
            )
        if job.accelerate.get("distributed_type") == "FSDP":
            yield Finding("error", "config", "the built-in trainer does not use FSDP.", "set train.strategy: zero3.")
        if job.train.lora and placement.zero_stage:
            message = "train.lora trains on one GPU, or on several with DDP, and this run would use ZeRO."
            yield Finding("error", "config", message, "remove train.deepspeed_config and train.accelerate_config.")
        if _has_fp32_experts(job, placement):
            message = "autocast does not reach the experts, so they compute in TF32 at best, at half the speed of bf16."
            yield Finding("warning", "experts", message, "set train.strategy: zero2 or zero3, also on one GPU.")
        if placement.precision == "fp16" and weights_dtype(job, placement) == "bf16":
            yield Finding("error", "config", "fp16 mixed precision needs fp32 weights.", "drop train.weights_dtype.")

    def check_model(self) -> Iterable[Finding]:
        load_tokenizer(hub.locate(self.job.base, weights=False), None)
        if not self.job.train.from_scratch:
            open_tensors(Source.locate(self.job.base), "base")
        from regraft.checkpoints.text_model import towers_of  # Imported late, because these import transformers.
        from regraft.graft.conversion import empty_text_model

        train, config = self.job.train, Source.locate(self.job.base, weights=False).model_config()
        if (model := empty_text_model(config)) is None:
            if "auto_map" not in config:  # A model with its own code is checked when the trainer loads it.
                message = f"transformers cannot load {self.job.base}, a {config.get('model_type')}, to train on text."
                yield Finding("error", "model", message, "check model.base, upgrade transformers, or use train.script.")
            return
        frozen = frozen_in(model, train.freeze)
        if train.lora:
            layers = adapted_layers(model, train.lora, [*frozen, *towers_of(model)])
            yield Finding("ok", "model", f"{train.lora} adapts {len(layers)} layers.")
        elif frozen:
            yield Finding("ok", "model", f"{sum(tensor.numel() for tensor in frozen):,} of its parameters are frozen.")

    def check_inputs(self, restart: bool) -> Iterator[tuple[str, Iterable[Finding]]]:
        if self.job.train.node_rank == 0:
            yield "data", self._check_data(restart)
            if self.job.train.start_from:
                yield "start", self._check_start(restart)

    def check_resume(self, placement: Placement, resume: Checkpoint) -> Iterator[Finding]:
        stored = read_run_settings(self.job.root).get("train")
        if stored and {*(frozen := stored.get("freeze", []))} != {*self.job.train.freeze}:
            message = (
                f"{resume.name} was trained with train.freeze {frozen}, "
                "and its optimizer's state fits no other set of frozen tensors."
            )
            yield Finding(
                "error", "resume", message, "put that value back, or start another run with train.start_from."
            )
        elif resume.process_count and resume.is_sharded_by_zero != bool(placement.zero_stage):
            saved_with = "with" if resume.is_sharded_by_zero else "without"
            message = f"{resume.name} was saved {saved_with} ZeRO, and {placement.strategy} cannot load its optimizer."
            yield Finding(
                "error", "resume", message, "set train.strategy as it was for that checkpoint, or pass --restart."
            )
        else:
            yield from super().check_resume(placement, resume)
        yield from check_changes(self.job, resume, placement.world_size)

    def check_further_training(self, placement: Placement, resume: Checkpoint | None) -> Iterator[Finding]:
        if not (resume and 0 < self.job.number("max_steps") <= (resume.step or 0)):
            yield from super().check_further_training(placement, resume)

    def _check_start(self, restart: bool) -> Iterator[Finding]:
        # A run that has a checkpoint no longer needs the earlier run.
        if restart or not find_checkpoints(self.job.root):
            yield Finding("ok", "start", f"training starts from {check_start(self.job).location}.")

    def _check_data(self, restart: bool) -> Iterator[Finding]:
        try:
            found = survey(self, restart)
        except InputError as error:  # The message has one line for each bad record.
            yield from (Finding("error", "data", line) for line in str(error).splitlines())
        else:
            self.data_size = size_of(found, self.job)
            yield from findings_in(found)


def _has_experts(job: Job) -> bool:
    with suppress(RegraftError):
        return bool(setting(Source.locate(job.base, weights=False).model_config(), "num_experts_per_tok"))
    return False


def _has_fp32_experts(job: Job, placement: Placement) -> bool:
    """True if a mixture of experts would be trained on a GPU with its weights in fp32."""
    is_fp32 = not (placement.zero_stage or job.train.lora) and job.train.weights_dtype == "fp32"
    return placement.on_gpu and is_fp32 and _has_experts(job)


def _has_towers_in_optimizer(job: Job, resume: str) -> bool:
    """True if the checkpoint's optimizer lists a vision tower's tensors, and so can be loaded only if it still does.

    That is so for a run that regraft 0.1 or another trainer began.
    """
    step = next((found.step for found in find_checkpoints(job.root) if found.name == Path(resume).name), None)
    attempts = leading_to(step, read_attempts(job.root))
    return not attempts or attempts[0].from_step > 0 or release_of(attempts[0].versions["regraft"]) < (0, 2)


def _spec(attempt: Attempt) -> TrainerSpec:
    job, placement = attempt.job, attempt.placement
    assert job.data
    defaults: dict[str, Any] = {"logging_steps": 10, "disable_tqdm": True, "dataloader_pin_memory": placement.on_gpu}
    if job.data.validation or job.data.validation_fraction:  # Each checkpoint gets a score.
        by_epoch = job.argument("save_strategy") == "epoch"
        defaults |= {"eval_strategy": "epoch" if by_epoch else "steps", "eval_steps": job.argument("save_steps", 500)}
        defaults |= {"per_device_eval_batch_size": attempt.batch.micro, "prediction_loss_only": True}
    if placement.precision == "bf16" and _has_fp32_experts(job, placement):  # A GPU that has bf16 has TF32.
        defaults["tf32"] = True
    if placement.on_gpu and "liger-kernel" in versions(job.train.venv) and not _has_experts(job):
        # Liger's norms, rotary embedding and feed-forward are used. The loss stays regraft's, which is chunked too.
        kernels = {"fused_linear_cross_entropy": False, "cross_entropy": False}
        defaults |= {"use_liger_kernel": True, "liger_kernel_config": kernels}
    left_out = ("save_total_limit", "gradient_checkpointing")  # Trainer's rotation would delete grafts too.
    ours = {
        "output_dir": str(job.root),
        "per_device_train_batch_size": attempt.batch.micro,
        "gradient_accumulation_steps": attempt.batch.accumulation,
        "activation_checkpointing": attempt.batch.checkpointing,
        "use_cpu": not placement.on_gpu,
        "bf16": placement.precision == "bf16",
        "fp16": placement.precision == "fp16",
        "deepspeed": str(attempt.deepspeed_file) if placement.zero_stage else None,
        "logging_nan_inf_filter": False,  # Trainer's filter would log a NaN loss as 0.
        "remove_unused_columns": False,
    }
    return TrainerSpec(
        base=attempt.base,
        base_name=job.base,
        template_from=attempt.template_from,
        data=job.data,
        evaluated=list(job.evaluated),
        cache=str(job.root / TOKEN_CACHE),
        written=job.written,
        start=str(job.root / START) if job.train.start_from and not attempt.resume else None,
        resume=attempt.resume,
        tokens=job.train.tokens,
        world_size=placement.world_size,
        from_scratch=job.train.from_scratch,
        freeze=job.train.freeze,
        freezes_towers=not (attempt.resume and _has_towers_in_optimizer(job, attempt.resume)),
        lora=job.train.lora,
        # Keeping freed memory is faster. In the excluded runs, the holes that it leaves in the heap would add a third
        # to the memory.
        keeps_freed_memory=not (
            placement.on_gpu
            or placement.zero_stage
            or placement.world_size > 1
            or attempt.batch.checkpointing
            or (job.train.lora and job.train.lora.quantize)
        ),
        router_bias_rate=0 if job.train.lora else job.train.router_bias_rate,  # An adapter has no place for the bias.
        weights_dtype=_DTYPES[weights_dtype(job, placement)],
        trust_remote_code=job.train.trust_remote_code,
        arguments=defaults | {name: value for name, value in job.train.args.items() if name not in left_out} | ours,
    )
