"""The replaced scripts' environment variables. Each applies only to its own command, and is printed when used."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from regraft.config import Layer, MergeConfig, nested, overlay, validated
from regraft.errors import UsageError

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

log = logging.getLogger(__name__)


def variable(name: str) -> str | None:
    """An empty variable counts as unset."""
    value = os.environ.get(name, "").strip()
    if value:
        log.info("using %s=%s", name, value)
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
        section, setting = key.split(".")
        given = flags.get(section) if isinstance(flags.get(section), Mapping) else {}
        assert given is not None
        is_overruled = setting in given or (name == "LR_DIR" and {"base", "instruct"} <= given.keys())
        if not is_overruled and (value := variable(name)):
            checked = validated(MergeConfig, nested(key, value), Path.cwd(), f"{name}={value}")
            layer = overlay(layer, checked.model_dump(exclude_unset=True))
    return layer
