"""How it cached, split and mixed the sources."""

import logging
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.compute

from regraft.core.errors import InputError
from regraft.core.keys import key_of, literal_key
from regraft.core.storage import locked, sync
from regraft.data.first_release.packing import sequences
from regraft.data.first_release.reading import files_of, read_records
from regraft.data.settings import DataSettings, DataSource

_CACHE_FORMAT = 1
_FEATURES = datasets.Features(
    {"input_ids": datasets.List(datasets.Value("int32")), "scored": datasets.List(datasets.Value("bool"))}
)

log = logging.getLogger(__name__)


def load_sets(settings: DataSettings, tokenizer: Any, cache: Path) -> tuple[Any, Any]:
    """The validation set is None if there is none. The first rank to arrive tokenises; the others wait for it."""
    datasets.disable_progress_bars()
    cache.mkdir(parents=True, exist_ok=True)
    with locked(cache / "lock", cache, wait=True):
        parts = [_tokenised(source, settings, tokenizer, cache) for source in settings.train]
        held_out = [_tokenised(source, settings, tokenizer, cache) for source in settings.validation]
    if settings.validation_fraction:
        if len(parts[0]) < 2:
            raise InputError(f"{settings.train[0].path}: is too short to hold some of it out. Lower data.max_length.")
        count = min(max(round(len(parts[0]) * settings.validation_fraction), 1), len(parts[0]) - 1)
        order = np.random.default_rng(0).permutation(len(parts[0]))
        held_out, parts[0] = [_rows(parts[0], order[:count])], _rows(parts[0], order[count:])
    if (first_weight := settings.train[0].weight) is not None:
        tokens_a_weight = token_count(parts[0]) / first_weight
        for index, source in enumerate(settings.train[1:], 1):
            parts[index] = _resized(parts[index], tokens_a_weight * (source.weight or 0))
    return datasets.concatenate_datasets(parts), datasets.concatenate_datasets(held_out) if held_out else None


def token_count(part: Any) -> int:
    batches = part.with_format("arrow").iter(10_000)
    return sum(
        int(pyarrow.compute.sum(pyarrow.compute.list_value_length(each["input_ids"])).as_py()) for each in batches
    )


def _resized(part: Any, tokens: float) -> Any:
    """A seeded sample of about that many tokens, which repeats a sequence only once it has used them all."""
    count = max(round(tokens * len(part) / token_count(part)), 1)
    return _rows(part, np.resize(np.random.default_rng(0).permutation(len(part)), count))


def _rows(part: Any, indices: Any) -> Any:
    return part.select(np.sort(indices), keep_in_memory=True)


def _tokenised(source: DataSource, settings: DataSettings, tokenizer: Any, cache: Path) -> Any:
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files_of(source)]
    tokenizers = [each for each in (tokenizer, getattr(tokenizer, "borrowed", None)) if each is not None]
    identity = (
        *(_CACHE_FORMAT, stamps, source.model_dump(exclude={"weight", "encoding"})),
        *(settings.max_length, settings.text_field, settings.messages_field),
        [(sorted(each.get_vocab().items()), each.chat_template, each.bos_token, each.eos_token) for each in tokenizers],
    )
    older = cache / f"{literal_key(identity)}.arrow"
    path = older if older.exists() else cache / f"{key_of(identity)}.arrow"
    if not path.exists():
        log.info("tokenising %s", source.path)
        draft = path.with_suffix(".draft")
        with datasets.arrow_writer.ArrowWriter(features=_FEATURES, path=str(draft)) as writer:
            for sequence in sequences(read_records(source, settings), tokenizer, settings.max_length):
                writer.write(sequence)
            written, _ = writer.finalize()
        if not written:
            raise InputError(f"{source.path}: gives no tokens to learn from. Is it empty, or data.max_length too low?")
        sync(draft)
        draft.rename(path)
    return datasets.Dataset.from_file(str(path))
