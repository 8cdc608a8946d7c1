"""Keeps one source's tokens on the disk, document by document. They are written again only if the source changes."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from regraft.core.keys import key_of
from regraft.core.settings import TEXT_SUFFIXES
from regraft.core.storage import json_bytes, read_json, sync, write_synced
from regraft.data import minhash
from regraft.data.documents.cache import readers_key
from regraft.data.encoding import NO_LOSS, Encoder, Losses, Piece
from regraft.data.files import Ledger, Share, files_of
from regraft.data.progress import Meter
from regraft.data.records import read_records
from regraft.data.settings import DataSettings, DataSource
from regraft.data.tokenizer import chat_tokenizer

_FORMAT = 3
_DOCUMENT = np.dtype([("end", "<i8"), ("hash", "<u8"), ("is_chat", "?")])
SIGNATURE = np.dtype(("<u2", minhash.PERMUTATIONS))


@dataclass(frozen=True)
class Store:
    """The folder that holds one source's tokens, and each document's end, hash, MinHash signature and place."""

    source: DataSource
    folder: Path
    ledger: Ledger
    losses: Losses
    highest_id: int

    @cached_property
    def documents(self) -> Any:
        return np.fromfile(self.folder / "documents", _DOCUMENT)

    @property
    def ends(self) -> Any:
        return self.documents["end"]

    @property
    def starts(self) -> Any:
        return np.concatenate([[0], self.ends])[:-1]

    def is_whole(self) -> bool:
        """True if the file of tokens is as long as the list of documents says."""
        return len(self.ends) > 0 and (self.folder / "tokens").stat().st_size == 4 * int(self.ends[-1])

    def tokens(self, start: int, end: int) -> Any:
        """Returns the tokens from `start` to `end`. A token that has no loss has the bit NO_LOSS set."""
        return np.fromfile(self.folder / "tokens", "<u4", end - start, offset=4 * start)

    def signatures(self, start: int, count: int) -> Any:
        return np.fromfile(self.folder / "signatures", SIGNATURE, count, offset=SIGNATURE.itemsize * start)

    def signatures_of(self, documents: Any) -> Any:
        with (self.folder / "signatures").open("rb") as file:
            rows = (
                os.pread(file.fileno(), SIGNATURE.itemsize, SIGNATURE.itemsize * number)
                for number in documents.tolist()
            )
            return np.frombuffer(b"".join(rows), SIGNATURE)

    def places(self) -> Iterator[str]:
        """Yields where each document comes from, such as a file and a line."""
        with (self.folder / "places").open(encoding="ascii") as file:
            yield from map(json.loads, file)

    def place_of(self, document: int) -> str:
        return next(islice(self.places(), document, None))


def tokenizer_key(tokenizer: Any) -> str:
    """Returns a key that changes whenever the tokenizer or its chat template could give other tokens."""
    both = {id(variant): variant for variant in (tokenizer, chat_tokenizer(tokenizer))}.values()
    rules = [
        variant.backend_tokenizer.to_str() if variant.is_fast else sorted(variant.get_vocab().items())
        for variant in both
    ]
    return key_of([rules, [(variant.chat_template, variant.bos_token, variant.eos_token) for variant in both]])


def open_store(source: DataSource, settings: DataSettings, tokenizer: Any, key: str, cache: Path) -> Store:
    """Returns a source's store, and tokenises the source first if the cache lacks it.

    The caller must hold the cache's lock. `key` is the result of `tokenizer_key`.
    """
    listed = Ledger()
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files_of(source, listed)]
    options = settings.model_dump(include={"max_length", "text_field", "messages_field"})
    name = key_of(
        [minhash.VERSION, readers_key(), stamps, source.model_dump(exclude={"weight", "collection"}), options, key]
    )
    if not (folder := cache / f"v{_FORMAT}-{name}").is_dir():
        draft = cache / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir()
            _write(draft, source, settings, tokenizer, listed)
            draft.rename(folder)
            sync(cache)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    about = read_json(folder / "about.json")
    ledger = Ledger(about["read"], listed.skipped | about["skipped"], listed.passed_over, listed.notes + about["notes"])
    ledger.shares = {path: Share(*share) for path, share in about["shares"].items()}
    return Store(source, folder, ledger, Losses(**about["losses"]), about["highest_id"])


def _write(folder: Path, source: DataSource, settings: DataSettings, tokenizer: Any, listed: Ledger) -> None:
    """Tokenises a source into `folder`.

    What `listed` says about skipped files is not stored, because the files are listed again each time.
    """
    ledger, encoder = Ledger(), Encoder(tokenizer, settings.max_length)
    highest_id = _write_documents(folder, source, encoder.batches(read_records(source, settings, ledger)))
    about = {
        "read": ledger.read,
        "skipped": {path: cause for path, cause in ledger.skipped.items() if path not in listed.skipped},
        "notes": [note for note in ledger.notes if note not in listed.notes],
        "shares": ledger.shares,
        "losses": asdict(encoder.losses),
        "highest_id": highest_id,
    }
    write_synced(folder / "about.json", json_bytes(about))
    sync(folder)


def _write_documents(folder: Path, source: DataSource, batches: Iterable[list[tuple[Piece, Any]]]) -> int:
    """Writes the files of a store, and returns the highest id of any token."""
    paths, end, highest = files_of(source), 0, 0
    # Only of a plain file does the size tell how much text it holds.
    is_plain = all(path.suffix in (*TEXT_SUFFIXES, ".jsonl") for path in paths)
    megabytes = round(sum(path.stat().st_size for path in paths) / 1e6) if is_plain else 0
    meter = Meter(f"tokenising {source.path}", "MB", megabytes or None, plural="MB")
    hashed, signature = xxhash.xxh3_64(), None
    with ExitStack() as stack:
        names = ("tokens", "documents", "signatures", "places")
        tokens, documents, signatures, places = files = [
            stack.enter_context((folder / name).open("xb")) for name in names
        ]
        for batch in filter(None, batches):
            finished, theirs = [], minhash.signatures([piece.text for piece, _ in batch])
            for (piece, ids), row in zip(batch, theirs, strict=True):
                hashed.update(ids)
                end, signature = end + len(ids), row if signature is None else np.minimum(signature, row)
                if piece.is_last:
                    finished.append((end, digest := hashed.intdigest(), piece.chat is not None))
                    if signature[0] == minhash.NO_WORDS:  # Texts with no words must not count as copies.
                        signature = minhash.mixed(np.arange(minhash.PERMUTATIONS, dtype=np.uint64) + np.uint64(digest))
                    signatures.write(signature.astype("<u2").tobytes())
                    places.write(json.dumps(piece.place).encode() + b"\n")
                    hashed, signature = xxhash.xxh3_64(), None
            joined = np.concatenate([ids for _, ids in batch]).astype("<u4", copy=False)
            highest = max(highest, int((joined & np.uint32(NO_LOSS - 1)).max(initial=0)))
            tokens.write(joined.data)
            documents.write(np.array(finished, _DOCUMENT).tobytes())
            meter.add(sum(len(piece.text.encode(errors="replace")) for piece, _ in batch) / 1e6)
        for file in files:
            file.flush()
            os.fsync(file.fileno())
    return highest
