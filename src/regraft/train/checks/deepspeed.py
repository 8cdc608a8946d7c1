"""Checks the user's DeepSpeed config against DeepSpeed's own schema."""

from collections.abc import Iterator
from importlib.util import find_spec

from pydantic import ValidationError

from regraft.core.findings import Finding
from regraft.train.launch.job import Job

_NUMBERS = ("gradient_clipping", "gradient_accumulation_steps", "train_batch_size", "train_micro_batch_size_per_gpu")


def check_deepspeed(job: Job) -> Iterator[Finding]:
    path, zero = job.train.deepspeed_config, job.deepspeed.get("zero_optimization")
    for key in _NUMBERS:
        if (value := job.deepspeed.get(key, "auto")) != "auto" and not isinstance(value, int | float):
            yield Finding("error", "config", f"{path}: {key} is {value!r}.", 'give a number, or "auto".')
    # The DeepSpeed in `train.venv` may know other keys than the one that is installed here.
    if not isinstance(zero, dict) or job.train.venv or not find_spec("deepspeed"):
        return
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    try:
        DeepSpeedZeroConfig(**zero)
    except ValidationError as error:
        for problem in error.errors():
            key = ".".join(map(str, ("zero_optimization", *problem["loc"])))
            yield Finding("error", "config", f"{path}: {key}: {problem['msg']}.", "correct that setting.")
