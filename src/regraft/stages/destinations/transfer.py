"""Sends files to a destination and fetches them. A copy counts only once it has been read back and hashed."""

import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from regraft.checkpoints.weights.blocks import BLOCK_BYTES, FileRecord, block_digests, record_of_digests
from regraft.core.errors import InputError, RegraftError, TransientError
from regraft.core.formatting import counted, few, size_text
from regraft.core.keys import literal_key
from regraft.core.storage import MAX_JSON_BYTES
from regraft.data.progress import megabytes_of
from regraft.stages.destinations.settings import hub_repository
from regraft.stages.destinations.store import Store, cause_of, inside

_PIECE_BYTES = 16 * BLOCK_BYTES
_READERS = 8

log = logging.getLogger(__name__)
Records = Mapping[str, FileRecord]


class MismatchError(TransientError):
    """An uploaded file, when read back, differs from what was meant to be sent."""


@contextmanager
def reaching(url: str, private: bool | None = None) -> Iterator[Store]:
    """Opens a destination, and turns its client's errors into TransientError.

    Unless `private` is None, a hub repository or bucket is created if need be. If it is true, a public one is refused.
    """
    try:
        if repository := hub_repository(url):
            from regraft.stages.destinations.hub_store import HubStore

            store = HubStore(url, repository)
            if private is not None:
                store.create(private)
            yield store
        elif url.startswith("hf://buckets/"):
            from regraft.stages.destinations.hub_store import BucketStore

            bucket = BucketStore(url)
            if private is not None:
                bucket.create(private)
            yield bucket
        else:
            from regraft.stages.destinations.file_stores import FolderStore, FsspecStore

            yield (FolderStore if url.startswith("/") else FsspecStore)(url)
    except RegraftError:
        raise
    except Exception as error:  # Each store's client has errors of its own.
        fix = "its permissions and its free space" if url.startswith("/") else "the network and the credentials"
        raise TransientError(f"{url}: {cause_of(error).rstrip('.')}. Check the destination, {fix}.") from None


def read_small(store: Store, name: str) -> bytes | None:
    size = store.size(name)
    if size and size > MAX_JSON_BYTES:
        raise InputError(f"{store.url}/{name}: is larger than the limit of {size_text(MAX_JSON_BYTES)}. Move it away.")
    return store.read(name, 0, size) if size else None


def put_small(store: Store, files: Mapping[str, bytes]) -> None:
    """Writes small files to an upload destination, and reads them back. Raises if one comes back changed."""
    store.change(files)
    if changed := [name for name, content in files.items() if read_small(store, name) != content]:
        raise MismatchError(f"{store.url}: {few(changed)} came back changed after the upload. Check the destination.")


def stream(
    store: Store, name: str, size: int, keep: Callable[[int, bytes], None] = lambda offset, piece: None
) -> FileRecord:
    """Reads a file from a destination, hands each piece to `keep`, and returns the file's size and hash."""

    count = megabytes_of(f"reading {inside(store.url, name)}", size)

    def digests(offset: int) -> bytes:
        piece = store.read(name, offset, min(offset + _PIECE_BYTES, size))
        keep(offset, piece)
        count(len(piece))
        return block_digests(piece)

    readers = ThreadPoolExecutor(_READERS)
    try:
        return record_of_digests(size, readers.map(digests, range(0, size, _PIECE_BYTES)))
    finally:
        readers.shutdown(cancel_futures=True)


def differing(store: Store, folder: str, records: Records) -> list[str]:
    """Returns the files of `records` that are missing from a destination's `folder`, or have another size or hash."""
    sizes = {name: stored.size for name, stored in store.listing(folder).items()}
    return [
        name
        for name, record in records.items()
        if sizes.get(name) != record.size or stream(store, inside(folder, name), record.size) != record
    ]


def send(
    store: Store,
    folder: str,
    source: Path,
    records: Records,
    stale: Collection[str] = (),
    contents: Mapping[str, bytes] | None = None,
) -> None:
    """Uploads the files that the destination lacks, and verifies them.

    If anything is sent, the `stale` files there are removed. `contents` are sent in place of the files of those names.
    """
    missing = {name: records[name] for name in differing(store, folder, records)}
    place, size = inside(store.url, folder), size_text(sum(record.size for record in missing.values()))
    log.info(
        "%s: sending %s, %s; %d there already", place, counted(len(missing), "file"), size, len(records) - len(missing)
    )
    if missing:
        put = {inside(folder, name): (contents or {}).get(name, source / name) for name in missing}
        store.change(put, [inside(folder, name) for name in stale])
        if changed := differing(store, folder, missing):
            raise MismatchError(f"{place}: {few(changed)} came back changed after the upload. Check the destination.")


def fetch(store: Store, name: str, record: FileRecord, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:

        def keep(offset: int, piece: bytes) -> None:
            while piece:
                done = os.pwrite(file.fileno(), piece, offset)
                offset, piece = offset + done, piece[done:]

        if store.size(name) == record.size:
            stream(store, name, record.size, keep)


def seal(store: Store, folder: str, names: Collection[str]) -> str:
    """Returns a key of the sizes and versions that a destination reports for these files.

    It stays the same while the files are untouched, and is empty if the destination reports no versions.
    """
    listing = store.listing(folder)
    stored = [listing.get(name) for name in sorted(names)]
    return (
        literal_key([tuple(file) for file in stored if file]) if all(file and file.version for file in stored) else ""
    )


def is_intact(store: Store, folder: str, records: Records, earlier_seal: str) -> bool:
    """True if the files in a destination's `folder` still have the sizes and hashes in `records`.

    If the destination reports the same versions as at `earlier_seal`, nothing is downloaded, since that is billed.
    """
    return (bool(earlier_seal) and seal(store, folder, records) == earlier_seal) or not differing(
        store, folder, records
    )
