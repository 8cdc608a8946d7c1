"""Turns the variables and flags of the scripts that regraft replaces into config keys. docs/prefect.md has them.

Each variable applies only to its own command, and is logged when it is used. Messages elsewhere name the config key or
the flag, never one of these variables.
"""

import logging
import os
import shlex
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from regraft.core import hub
from regraft.core.errors import UsageError
from regraft.core.masking import masked_words
from regraft.core.settings import is_data_file
from regraft.flows.config import Layer, MergeConfig, nested, overlay, validated
from regraft.train.launch.megatron.settings import MegatronSettings
from regraft.train.launch.settings import TrainSettings

MERGE_VARIABLES = {
    "LR_DIR": "model.residual",
    "SAVE_DTYPE": "graft.save_dtype",
    "POLL_SECONDS": "merge.poll_seconds",
    "IDLE_LIMIT_SECONDS": "merge.idle_limit_seconds",
    "STABLE_SECONDS": "merge.stable_seconds",
    "SKIP_DONE": "merge.skip_done",
    "RETRY_COOLDOWN_SECONDS": "merge.retry_cooldown_seconds",
    "DROP_CACHES": "merge.drop_caches",
    "GPU_RESET": "merge.gpu_reset",
    "PYTHON_BIN": "merge.python_bin",
}

MEGATRON_VARIABLES = {
    "OUTPUT_CHECKPOINT_PATH": "output_dir",
    "GPUS_PER_NODE": "train.processes",
    "NNODES": "train.nodes",
    "NODE_RANK": "train.node_rank",
    "MASTER_ADDR": "train.master_addr",
    "MASTER_PORT": "train.master_port",
    "EXTRA_ARGS": "train.script_args",
    **{key.upper(): f"train.megatron.{key}" for key in MegatronSettings.model_fields},
}

log = logging.getLogger(__name__)


def variable(name: str) -> str | None:
    """Returns an environment variable's value, and logs its use. Returns None if it is unset or empty."""
    value = os.environ.get(name, "").strip()
    if value:
        log.info("using %s=%s", name, " ".join(masked_words(value.split(" "))))
    return value or None


def switch(name: str) -> bool | None:
    """Returns an environment variable's value as a boolean, or None if it is unset or empty."""
    value = variable(name)
    try:
        return None if value is None else TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise UsageError(f"{name}={value}: must be 1 or 0.") from None


def root_variable() -> str | None:
    """Returns the environment variable ROOT, which names the run's folder if `regraft merge` is given none."""
    return variable("ROOT")


def watch_variable() -> bool | None:
    """Returns the environment variable WATCH, for a `regraft merge` with neither `--watch` nor `--no-watch`."""
    return switch("WATCH")


def cleanup_variable() -> bool | None:
    """Returns the environment variable CLEANUP, for a `regraft merge` with neither `--cleanup` nor `--no-cleanup`."""
    return switch("CLEANUP")


def config_variable() -> str | None:
    """Returns the environment variable DAIMON_CONFIG, which names the config if `regraft train` is given none."""
    return variable("DAIMON_CONFIG")


def script_config_variable() -> list[Layer]:
    """Returns `train.script_config` as the environment variable DAIMON_CONFIG gives it.

    Call it only if the command line names regraft's config, because otherwise the variable names that config.
    """
    path = config_variable()
    return [nested("train.script_config", os.path.abspath(path))] if path else []


def venv_variable() -> list[Layer]:
    """Returns `train.venv` as the environment variable VENV_DIR gives it, if that is set."""
    path = variable("VENV_DIR")
    return [nested("train.venv", os.path.abspath(path))] if path else []


def train_flags(arguments: Namespace) -> list[Layer]:
    """Returns the settings that the flags of `regraft train` give. Their paths start from the working folder."""
    data = arguments.data
    values = {
        "model.base": arguments.model and hub.anchored(arguments.model),
        "data.train": data and (os.path.abspath(data) if is_data_file(data) else hub.anchored(data)),
        "output_dir": arguments.output and os.path.abspath(arguments.output),
        "train.device": None if arguments.num_gpus is None and arguments.gpu_ids is None else "gpu",
        "train.processes": "auto" if arguments.gpu_ids else arguments.num_gpus,
        "train.gpu_ids": arguments.gpu_ids,
        "train.exclude_smallest": arguments.exclude_smallest,
        "train.strategy": arguments.strategy,
        "train.mixed_precision": arguments.mixed_precision,
        "train.auto_tune": arguments.auto_tune,
    }
    return [nested(key, value) for key, value in values.items() if value is not None]


def merge_variables(flags: Layer) -> Layer:
    """Returns the settings that the variables in MERGE_VARIABLES give, except those that `flags` also sets."""
    layer: Layer = {}
    for name, key in MERGE_VARIABLES.items():
        names_a_pair = _sets(flags, "model.base") and _sets(flags, "model.instruct")
        is_overruled = _sets(flags, key) or (name == "LR_DIR" and names_a_pair)
        if not is_overruled and (value := variable(name)):
            checked = validated(MergeConfig, nested(key, value), Path.cwd(), f"{name}={value}")
            layer = overlay(layer, checked.model_dump(exclude_unset=True))
    return layer


def megatron_variables(flags: Layer) -> Layer:
    """Returns the settings that the Megatron launcher's variables give, except those that `flags` also sets.

    Each variable is checked by itself, so that an error can name it. Its paths start from the working folder.
    """
    if os.environ.get("MOE_AUX_LOSS_COEFF", "").strip():
        raise UsageError("MOE_AUX_LOSS_COEFF is set, but this recipe balances without an auxiliary loss. Unset it.")
    layer: Layer = {}
    for name, key in MEGATRON_VARIABLES.items():
        text = os.environ.get(name, "").strip()
        if not text or _sets(flags, key):
            continue
        value: object = os.path.abspath(text) if key == "output_dir" else text
        if name == "EXTRA_ARGS":
            try:
                value = TrainSettings(script="/", script_args=shlex.split(text)).script_args  # Raises for a secret.
            except ValueError as error:
                cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
                raise UsageError(f"EXTRA_ARGS: {cause}.") from None
        elif (setting := key.removeprefix("train.megatron.")) != key:
            value = getattr(validated(MegatronSettings, {setting: text}, Path.cwd(), f"{name}={text}"), setting)
        # Logs that the variable is used.
        variable(name)
        layer = overlay(layer, nested(key, value))
    return layer


def _sets(layer: object, dotted_key: str) -> bool:
    key, _, rest = dotted_key.partition(".")
    return isinstance(layer, Mapping) and key in layer and (not rest or _sets(layer[key], rest))
