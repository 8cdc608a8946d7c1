"""A receipt counts only while its copy is still there."""

import logging
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from regraft.errors import explaining_os_errors
from regraft.graft.manifest import MANIFEST
from regraft.publish.backup import COPY
from regraft.publish.store import inside
from regraft.publish.transfer import reaching
from regraft.rundir.markers import Markers, MarkKind
from regraft.rundir.scan import CheckpointStatus
from regraft.rundir.tuned import scan_models
from regraft.rundir.uploads import Receipt, Uploads, published_files, undo_files

_KINDS: tuple[MarkKind, ...] = ("published", "backed-up", "undo-backed-up")

log = logging.getLogger(__name__)


class _Claim(NamedTuple):
    name: str
    kind: MarkKind
    what: str
    receipt: Receipt
    sizes: Mapping[str, int | None]  # By each file's name at the destination. None: any size.


def has_receipts(root: Path) -> bool:
    return any(map(Markers(root).names, _KINDS))


def audit_receipts(root: Path) -> None:
    """Forget each receipt whose files are missing there, or of another size. It takes one listing a destination."""
    uploads = Uploads(root)
    with explaining_os_errors(root):
        statuses = scan_models(root, None) if has_receipts(root) else []
        claims = [claim for status in statuses for claim in _claims(status, uploads)]
    for url, group in groupby(sorted(claims, key=lambda claim: claim.receipt.url), lambda claim: claim.receipt.url):
        with reaching(url) as store:
            there = store.listing("")
        for claim in group:
            if any(name not in there or size not in (None, there[name].size) for name, size in claim.sizes.items()):
                log.warning("%s is no longer whole at %s, so it is to be sent again", claim.what, url)
                Markers(root).forget(claim.name, claim.kind)


def _claims(status: CheckpointStatus, uploads: Uploads) -> Iterator[_Claim]:
    def of_backup(receipt: Receipt, folder: Path, names: list[str]) -> dict[str, int | None]:
        sizes = {f"{receipt.folder}/files/{name}": (folder / name).stat().st_size for name in names}
        return {**sizes, f"{receipt.folder}/{COPY}": None}

    name, checkpoint = status.name, status.checkpoint
    if status.manifest and (receipt := uploads.published(status)):
        sizes = {inside(receipt.folder, file): record.size for file, record in published_files(status, receipt).items()}
        sizes_there = {**sizes, inside(receipt.folder, MANIFEST): None}
        yield _Claim(name, "published", f"the graft of {name}", receipt, sizes_there)
    if receipt := uploads.backed_up(checkpoint):
        sizes_there = of_backup(receipt, checkpoint.path, checkpoint.files)
        yield _Claim(name, "backed-up", f"the backup of {name}", receipt, sizes_there)
    if status.undo and (receipt := uploads.undo_backed_up(status)):
        sizes_there = of_backup(receipt, status.undo, undo_files(status))
        yield _Claim(name, "undo-backed-up", f"the undo record of {name}", receipt, sizes_there)
