"""A receipt counts only while its copy is still there."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from regraft.core.errors import explaining_os_errors
from regraft.graft.manifest import MANIFEST
from regraft.run.markers import Markers, MarkKind
from regraft.run.tuned import scan_models
from regraft.run.uploads import Receipt, Uploads, published_files
from regraft.stages.backup.parts import MARKS, BackupPlan
from regraft.stages.destinations.copies import COPY
from regraft.stages.destinations.settings import PublishSettings
from regraft.stages.destinations.store import inside
from regraft.stages.destinations.transfer import reaching

_KINDS: set[MarkKind] = {"published", *MARKS.values()}

log = logging.getLogger(__name__)


class _Claim(NamedTuple):
    name: str
    kind: MarkKind
    receipt: Receipt
    sizes: Mapping[str, int | None]  # By each file's name at the destination. None: any size.


def has_receipts(root: Path) -> bool:
    return any(map(Markers(root).names, _KINDS))


def audit_receipts(root: Path, settings: PublishSettings | None = None, only: str | None = None) -> None:
    """Forgets each receipt whose files are missing there, or of another size. It takes one listing a destination.

    With `only`, it checks just the copies that give the model of that name back.
    """
    with explaining_os_errors(root):
        claims = list(_claims(root, settings or PublishSettings(), only)) if has_receipts(root) else []
    for url, group in groupby(sorted(claims, key=lambda claim: claim.receipt.url), lambda claim: claim.receipt.url):
        of_this_url = list(group)
        with reaching(url) as store:
            folders = {claim.receipt.folder for claim in of_this_url} if only else {""}
            there = {inside(folder, name): each for folder in folders for name, each in store.listing(folder).items()}
        for claim in of_this_url:
            if any(name not in there or size not in (None, there[name].size) for name, size in claim.sizes.items()):
                log.warning("%s is no longer whole, so it is to be sent again", inside(url, claim.receipt.folder))
                Markers(root).forget(claim.name, claim.kind)


def _claims(root: Path, settings: PublishSettings, only: str | None) -> Iterator[_Claim]:
    uploads, plan = Uploads(root), BackupPlan(root, scan_models(root, None), settings)
    statuses = [status for name, status in plan.models.items() if only in (None, name)]
    for status in statuses:
        if status.manifest and (receipt := uploads.published(status)):
            sizes = {
                inside(receipt.folder, file): record.size for file, record in published_files(status, receipt).items()
            }
            yield _Claim(status.name, "published", receipt, {**sizes, inside(receipt.folder, MANIFEST): None})
    for part in [each for status in statuses for each in plan.parts_of(status)] if only else plan.every_part():
        with suppress(FileNotFoundError):  # Clean-up has just deleted it, so its receipt counts for nothing.
            if receipt := plan.receipt(part):
                names = () if part.area == "replies" else part.files  # Those are packed into one file.
                sizes = {f"{receipt.folder}/files/{name}": (part.source / name).stat().st_size for name in names}
                yield _Claim(part.name, MARKS[part.area], receipt, {**sizes, f"{receipt.folder}/{COPY}": None})
