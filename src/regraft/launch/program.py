"""What the launcher starts: the built-in trainer, or the user's script."""

import re
from pathlib import Path
from typing import Any, Literal

from regraft.launch.attempt import Attempt
from regraft.training.spec import TOKEN_CACHE, TrainerSpec

_DTYPES: dict[str, Literal["bfloat16", "float16", "float32"]] = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "no": "float32",
}


def arguments(attempt: Attempt, files: dict[Path, str]) -> list[str]:
    if script := attempt.job.train.script:
        return [script, *_script_arguments(attempt)]
    path = attempt.folder / "trainer.json"
    files[path] = _spec(attempt).model_dump_json(indent=2) + "\n"
    return ["-m", "regraft.training.entry", str(path)]


def _script_arguments(attempt: Attempt) -> list[str]:
    train = attempt.job.train
    values = {
        "resume": attempt.resume,
        "output_dir": str(attempt.job.root),
        "model": attempt.base,
        "config": train.script_config,
        "deepspeed_config": train.deepspeed_config
        or (str(attempt.deepspeed_file) if attempt.placement.zero_stage else None),
        "micro_batch": str(attempt.batch.micro),
        "accumulation": str(attempt.batch.accumulation),
    }
    placeholder = re.compile(rf"\{{({'|'.join(values)})\}}")
    given = list(train.script_args)
    for option, name in (("--config", "config"), ("--deepspeed", "deepspeed_config")):
        if not any(word.split("=")[0] == option or f"{{{name}}}" in word for word in given):
            given = [option, f"{{{name}}}", *given]
    words: list[str] = []
    for word in given:
        if all(values[name] for name in placeholder.findall(word)):
            words.append(placeholder.sub(lambda found: values[found[1]] or "", word))
        elif placeholder.fullmatch(word) and words and words[-1].startswith("-") and "=" not in words[-1]:
            words.pop()  # With nothing to resume, `--resume {resume}` goes as a whole.
    return words


def _spec(attempt: Attempt) -> TrainerSpec:
    job, placement = attempt.job, attempt.placement
    assert job.data
    defaults: dict[str, Any] = {"logging_steps": 10, "disable_tqdm": True, "dataloader_pin_memory": placement.on_gpu}
    if job.data.validation or job.data.validation_fraction:  # Each checkpoint gets a score.
        by_epoch = job.argument("save_strategy") == "epoch"
        defaults |= {"eval_strategy": "epoch" if by_epoch else "steps", "eval_steps": job.argument("save_steps", 500)}
        defaults |= {"per_device_eval_batch_size": attempt.batch.micro, "prediction_loss_only": True}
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
        "logging_nan_inf_filter": False,  # It would log a NaN loss as 0.
        "remove_unused_columns": False,
    }
    return TrainerSpec(
        base=attempt.base,
        template_from=attempt.template_from,
        data=job.data,
        cache=str(job.root / TOKEN_CACHE),
        resume=attempt.resume,
        tokens=job.train.tokens,
        world_size=placement.world_size,
        from_scratch=job.train.from_scratch,
        router_bias_rate=job.train.router_bias_rate,
        # ZeRO keeps fp32 master weights of its own.
        weights_dtype=_DTYPES[placement.precision if placement.zero_stage else job.train.weights_dtype],
        trust_remote_code=job.train.trust_remote_code,
        arguments=defaults | {name: value for name, value in job.train.args.items() if name not in left_out} | ours,
    )
