"""Keep training a base model, and graft the instruction residual onto every checkpoint."""

from importlib import import_module
from typing import TYPE_CHECKING

from regraft.core.errors import RegraftError

if TYPE_CHECKING:
    from regraft.graft.extract import extract_residual
    from regraft.graft.run import graft_checkpoint
    from regraft.graft.verify import verify_output
    from regraft.train.checkpointing.loop import Checkpointing

__all__ = ["Checkpointing", "RegraftError", "extract_residual", "graft_checkpoint", "verify_output"]

_MODULE_OF = {
    "Checkpointing": "train.checkpointing.loop",
    "extract_residual": "graft.extract",
    "graft_checkpoint": "graft.run",
    "verify_output": "graft.verify",
}


def __getattr__(name: str) -> object:
    # The public names are loaded on first use, because every command and child process imports this package.
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'regraft' has no attribute {name!r}")
    return getattr(import_module(f"regraft.{_MODULE_OF[name]}"), name)
