"""Remembers, in the user's cache, what each model has given for each test. Importing this module imports torch.

A model is known by its weights, and not by its name or its run. So the base and the instruct model are tested once on a
machine, and a blend that `tune` has tested on half of the tests takes only the other half when it is written.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Any, TypeVar

import torch
import xxhash

from regraft.core.errors import RegraftError
from regraft.core.keys import key_of
from regraft.core.storage import read_json, replace_file, user_cache
from regraft.data.store import tokenizer_key
from regraft.inference.models import Candidate

_FOLDER = "results-v1"
_MOST_MODELS = 500  # Beyond this many, the models that were tested longest ago are forgotten.

Test = TypeVar("Test")


class Memory:
    """The results of one loaded model. If `is_stored` is false, they last only as long as this object."""

    def __init__(self, candidate: Candidate, *, is_stored: bool) -> None:
        has_weights_here = not any(tensor.is_meta for tensor in candidate.model.parameters())
        self._path = user_cache(_FOLDER) / f"{_key(candidate)}.json" if is_stored and has_weights_here else None
        self._results: dict[str, Any] = {}
        with suppress(RegraftError, OSError):  # The file only saves time, so it may be missing or damaged.
            self._results = read_json(self._path) if self._path else {}

    def results(self, kind: object, tests: Sequence[Test], run: Callable[[list[Test]], Iterable[Any]]) -> list[Any]:
        """Returns the result of each test. `run` is given the tests that are new, and returns their results in order.

        `kind` holds the settings that a result depends on. It, the tests and the results must all be fit for JSON.
        """
        keys = [key_of([kind, test]) for test in tests]
        if new := {key: test for key, test in zip(keys, tests, strict=True) if key not in self._results}:
            self._results |= zip(new, run(list(new.values())), strict=True)
            with suppress(OSError):
                self._store()
        return [self._results[key] for key in keys]

    def _store(self) -> None:
        if self._path:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # Replies can quote private documents.
            replace_file(self._path, json.dumps(self._results).encode())
            for old in sorted(self._path.parent.glob("*.json"), key=lambda path: path.stat().st_mtime)[:-_MOST_MODELS]:
                old.unlink()


def _key(candidate: Candidate) -> str:
    """Returns a key of all that decides what a loaded model computes."""
    model, weights = candidate.model, xxhash.xxh3_128()
    for name, tensor in model.state_dict().items():
        weights.update(f"{name} {tensor.dtype}".encode())
        weights.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    config = {name: value for name, value in model.config.to_dict().items() if name != "_name_or_path"}
    code = [version(package) for package in ("regraft", "transformers", "torch")]
    return key_of(
        [weights.hexdigest(), config, tokenizer_key(candidate.tokenizer), candidate.stop_ids, model.device.type, code]
    )
