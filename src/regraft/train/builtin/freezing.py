"""Finds the tensors that `train.freeze` excludes from training."""

from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from regraft.core.errors import UsageError
from regraft.core.formatting import few


def frozen_in(model: Any, patterns: Sequence[str]) -> list[Any]:
    """Returns the model's parameters that match the patterns of `train.freeze`. Raises if a pattern matches none.

    It also raises if every parameter matches, since nothing would be trained.

    A tied tensor matches under either of its names, and is returned once.
    """
    named, frozen = dict(model.named_parameters(remove_duplicate=False)), dict[int, Any]()
    for pattern in patterns:
        found = [tensor for name, tensor in named.items() if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not found:
            parts = dict.fromkeys(part for name in named for part in name.split(".")[:-1] if not part.isdigit())
            hint = f"Did you mean {nearest[0]}? " if (nearest := get_close_matches(pattern, parts, 1)) else ""
            raise UsageError(
                f"train.freeze: no tensor fits {pattern}. {hint}The tensors' names are made of {few(parts, 30)}."
            )
        frozen |= {id(tensor): tensor for tensor in found}
    if frozen.keys() == set(map(id, named.values())):
        raise UsageError("train.freeze: fits every tensor, so nothing would be trained. Name fewer tensors.")
    return list(frozen.values())
