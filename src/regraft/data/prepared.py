"""A run's training and validation sequences, and the record that lets a resumed run train on the very same ones.

When the trainer starts, it records which tokens of the cache make up its sequences. A resumed run reads that record
and does not prepare its data again, so a later release can change how data is prepared without disturbing the run.
"""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from regraft.checkpoints.layouts.model_files import CONFIG
from regraft.core.errors import InputError
from regraft.core.keys import key_of
from regraft.core.storage import read_json, refuse_later_format, replace_file
from regraft.data.encoding import Losses
from regraft.data.files import Ledger, files_of
from regraft.data.isolation import isolates_documents
from regraft.data.passages import Passage
from regraft.data.rows import Packed, Rows
from regraft.data.selection import Selection, select
from regraft.data.settings import DataSettings, DataSource, Written
from regraft.data.store import Store
from regraft.data.summary import Summary, summarise
from regraft.data.tokenizer import chat_tokenizer
from regraft.data.trained_passages import trained_passages
from regraft.graft.model_config import setting

RECORD = "prepared.npz"  # In the token cache.
# The version covers the record, and the files `tokens` and `documents` in the folders that the record names.
FORMAT_VERSION = 1


class Prepared:
    """The sequences that the built-in trainer trains and validates on.

    `evaluated` are the evaluation's sources, which the training data is checked against for copies. With `resuming`,
    the recorded sequences are used, unless the user has changed the data or its settings since they were recorded.
    """

    train: Rows
    validation: Rows | None
    is_as_recorded: bool

    def __init__(
        self,
        settings: DataSettings,
        tokenizer: Any,
        cache: Path,
        evaluated: Sequence[DataSource] = (),
        written: Written | None = None,
        *,
        resuming: bool = False,
    ) -> None:
        self._settings, self.tokenizer, self._cache = settings, tokenizer, cache
        self._evaluated, self._written = evaluated, written or Written()
        corpus = settings.replay.corpus if settings.replay else None
        others = filter(None, (*evaluated, self._written.texts, self._written.replay, corpus))
        self._inputs = {"data": _data_key(settings, tokenizer), "other_sources": _files_key(others)}
        recorded = _read_record(cache, self._inputs) if resuming else None
        self.is_as_recorded = recorded is not None
        self.train, self.validation = recorded or (self._selection.train, self._selection.validation)

    @cached_property
    def _selection(self) -> Selection:
        return select(self._settings, self.tokenizer, self._cache, self._evaluated, self._written)

    @property
    def token_count(self) -> int:
        """The number of training tokens in an epoch."""
        return sum(self.train.token_counts)

    def record(self) -> None:
        """Stores which tokens make up the sequences, for the run to resume on. Call it in one process only."""
        about: dict[str, Any] = {"format_version": FORMAT_VERSION, "inputs": self._inputs}
        arrays: dict[str, Any] = {}
        for role, rows in (("train", self.train), ("validation", self.validation or Rows([]))):
            about[role] = []
            for number, (part, indices) in enumerate(zip(rows.parts, rows.indices, strict=True)):
                store = part.store
                about[role].append(
                    {
                        "source": store.source.path,
                        "folder": store.folder.name,
                        "highest_id": store.highest_id,
                        "length": part.length,
                    }
                )
                named = {"chosen": part.chosen, "starts": part.cut_starts, "ends": part.cut_ends, "indices": indices}
                arrays |= {f"{role}.{number}.{name}": array for name, array in named.items() if array is not None}
        content = io.BytesIO()
        np.savez(content, about=json.dumps(about), **arrays)
        replace_file(self._cache / RECORD, content.getvalue())

    def passages(self, characters: int) -> Iterator[Passage]:
        """Returns the passages of the documents that are trained on."""
        return trained_passages(self._settings, self._selection, characters)

    def summary(self) -> Summary:
        """Returns the figures and warnings about the data, which `regraft data` and preflight show."""
        return summarise(self._selection, self._settings, self._cache)

    def is_isolated_in(self, base: Path) -> bool:
        """True if documents that share a sequence will not attend to each other in the model `base`."""
        return self._settings.isolate_documents and isolates_documents(read_json(base / CONFIG))

    def check_rows(self, base: Path) -> None:
        """Raises if the data has a token for which the model's embedding has no row."""
        rows = setting(read_json(base / CONFIG), "vocab_size")
        for part in (*self.train.parts, *(self.validation.parts if self.validation else ())):
            if isinstance(rows, int) and (highest := part.store.highest_id) >= rows:
                chatting = chat_tokenizer(self.tokenizer)
                token = chatting.convert_ids_to_tokens(highest)
                raise InputError(
                    f"{part.store.source.path}: needs the token {token} (id {highest}), and the base model, {base}, "
                    f"has rows for only {rows} tokens. Train on plain text, or on a copy of the base that is saved "
                    f"after `resize_token_embeddings({len(chatting)})`."
                )


def recorded_validation(settings: DataSettings, tokenizer: Any, cache: Path) -> Rows | None:
    """Returns the validation sequences that the trainer recorded, or None if there are none for today's data."""
    recorded = _read_record(cache, {"data": _data_key(settings, tokenizer)})
    return recorded[1] if recorded else None


def _data_key(settings: DataSettings, tokenizer: Any) -> str:
    """Returns a key that changes when the user changes the data, but not when a library is upgraded."""
    vocabulary = [len(tokenizer), tokenizer.bos_token, tokenizer.eos_token, chat_tokenizer(tokenizer).chat_template]
    files = _files_key([*settings.train, *settings.validation])
    return key_of([settings.model_dump(exclude_defaults=True), files, vocabulary])


def _files_key(sources: Iterable[DataSource]) -> str:
    facts = []
    for source in sources:
        stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files_of(source)]
        facts.append([source.model_dump(exclude_defaults=True), stamps])
    return key_of(facts)


def _read_record(cache: Path, inputs: dict[str, str]) -> tuple[Rows, Rows | None] | None:
    """Returns the recorded training and validation sequences.

    Returns None if they were made from other `inputs`, or if the record or its tokens are gone or damaged.
    """
    path = cache / RECORD
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            about = json.loads(arrays["about"].item())
            refuse_later_format(path, about["format_version"], FORMAT_VERSION)
            if not inputs.items() <= about["inputs"].items():
                return None
            train, validation = (_rows_in(cache, role, about[role], arrays) for role in ("train", "validation"))
    except (FileNotFoundError, NotADirectoryError, BadZipFile, EOFError, KeyError, ValueError):
        return None
    return train, validation if validation.parts else None


def _rows_in(cache: Path, role: str, entries: list[dict[str, Any]], arrays: Any) -> Rows:
    parts, all_indices = [], []
    for number, entry in enumerate(entries):
        source = DataSource.model_construct(path=entry["source"])
        store = Store(source, cache / entry["folder"], Ledger(), Losses(), entry["highest_id"])
        if not store.is_whole():
            raise ValueError(f"{store.folder}: some of its tokens are missing")
        starts, ends, indices = (arrays.get(f"{role}.{number}.{name}") for name in ("starts", "ends", "indices"))
        parts.append(Packed(store, arrays[f"{role}.{number}.chosen"], entry["length"], starts, ends))
        all_indices.append(indices)
    return Rows(parts, all_indices)
