"""The replaced scripts' environment variables. Each applies only to its own command, and is printed when used."""

import logging
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from regraft.core.errors import UsageError
from regraft.core.masking import masked_words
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
    """An empty variable counts as unset."""
    value = os.environ.get(name, "").strip()
    if value:
        log.info("using %s=%s", name, " ".join(masked_words(value.split(" "))))
    return value or None


def switch(name: str) -> bool | None:
    value = variable(name)
    try:
        return None if value is None else TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise UsageError(f"{name}={value}: must be 1 or 0.") from None


def merge_variables(flags: Layer) -> Layer:
    """The settings that variables give, but for those that `flags` give too."""
    layer: Layer = {}
    for name, key in MERGE_VARIABLES.items():
        names_a_pair = _sets(flags, "model.base") and _sets(flags, "model.instruct")
        is_overruled = _sets(flags, key) or (name == "LR_DIR" and names_a_pair)
        if not is_overruled and (value := variable(name)):
            checked = validated(MergeConfig, nested(key, value), Path.cwd(), f"{name}={value}")
            layer = overlay(layer, checked.model_dump(exclude_unset=True))
    return layer


def megatron_variables(flags: Layer) -> Layer:
    """Each is checked by itself, so that an error names it, and its paths start from the working folder."""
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
                value = TrainSettings(script="/", script_args=shlex.split(text)).script_args  # Refuses a secret.
            except ValueError as error:
                cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
                raise UsageError(f"EXTRA_ARGS: {cause}.") from None
        elif (setting := key.removeprefix("train.megatron.")) != key:
            value = getattr(validated(MegatronSettings, {setting: text}, Path.cwd(), f"{name}={text}"), setting)
        variable(name)
        layer = overlay(layer, nested(key, value))
    return layer


def _sets(layer: object, dotted_key: str) -> bool:
    key, _, rest = dotted_key.partition(".")
    return isinstance(layer, Mapping) and key in layer and (not rest or _sets(layer[key], rest))
