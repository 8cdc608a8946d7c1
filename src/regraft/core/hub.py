"""Turns the name of a model, which is a path or a Hugging Face hub id, into a local folder."""

import os
import re
from pathlib import Path

from regraft.core.errors import InputError, TransientError

# In a published graft, this replaces the path of a local folder. It starts with a slash, so it cannot be a hub id.
WITHHELD = "/<local>"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", re.ASCII)
_SIDE_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "merge.log"]
# Repositories often hold the same weights again for other runtimes.
_OTHER_RUNTIMES = ["onnx/*", "original/*", "openvino/*", "coreml/*", "runs/*", "checkpoint-*", "consolidated*"]


def is_hub_id(name: str, relative_to: Path = Path()) -> bool:
    """True if `name` has the form of a hub id, `owner/model[@revision]`, and does not start with a local folder."""
    return _HUB_ID.fullmatch(name) is not None and not (relative_to / name.split("/")[0]).exists()


def anchored(name: str, relative_to: Path = Path()) -> str:
    """Returns a hub id unchanged, and a path as an absolute path, so that it means the same in any working folder."""
    return name if is_hub_id(name, relative_to) else os.path.abspath(relative_to / Path(name).expanduser())


def locate(name: str, *, weights: bool = True) -> Path:
    """Returns the local folder that holds a model, given the model's path or its Hugging Face hub id.

    A model on the hub is downloaded to the hub's cache. Its weights are downloaded only if `weights` is true.
    """
    if not is_hub_id(name):
        path = Path(anchored(name))
        if name.startswith(WITHHELD):
            raise InputError(
                f"{name}: was a folder on the machine that published this graft. "
                "Say where that input is now, with --base, --instruct, --residual, --plus-model or --plus-residual."
            )
        if not path.exists():
            raise InputError(f"{path}: no such folder. Check the path.")
        if not path.is_dir() and path.suffix != ".ckpt":  # A Lightning checkpoint is a single file.
            raise InputError(f"{path}: is a file. Name the folder that holds the model's weights and config.")
        return path
    folder = _download(name, _SIDE_FILES + (["*.safetensors"] if weights else []))
    if weights and not any(folder.glob("*.safetensors")):
        # Downloads from the same commit as the side files, even if the branch has just moved.
        folder = _download(f"{name.partition('@')[0]}@{folder.name}", ["pytorch_model*.bin", "adapter_model*.bin"])
    return folder


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class TerminalOnlyBar(tqdm):
        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **{**options, "disable": None, "delay": 1})  # type: ignore[no-untyped-call]

    repository, _, revision = name.partition("@")
    try:
        return Path(
            snapshot_download(
                repository,
                revision=revision or None,
                allow_patterns=patterns,
                ignore_patterns=_OTHER_RUNTIMES,
                tqdm_class=TerminalOnlyBar,
            )
        )
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        absent = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError)
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise (InputError if isinstance(error, absent) else TransientError)(
            f"{name}: no such folder, and the hub cannot serve it ({cause}). "
            "Check the name and the network, set HF_TOKEN for a private or gated model, or name a local folder."
        ) from error
