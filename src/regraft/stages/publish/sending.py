"""Publishes a graft, without its local paths: its files and its export, then its card, and its manifest last."""

import logging
from contextlib import suppress
from dataclasses import astuple
from itertools import count
from pathlib import Path
from typing import Self

from pydantic import Field

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.model_files import is_model_file
from regraft.checkpoints.layouts.places import export_of
from regraft.checkpoints.weights.blocks import FileRecord, record_of_bytes
from regraft.core.errors import DamagedOutputError, InputError, explaining_os_errors
from regraft.core.formatting import few
from regraft.graft.manifest import MANIFEST, Manifest, parse_manifest
from regraft.graft.public import public_files
from regraft.run.attempts import leading_to, read_attempts
from regraft.run.exports import EXPORT_MANIFEST, ExportManifest, parse_export_manifest
from regraft.run.markers import Markers, lock_in
from regraft.run.ranking import LEARNED, Criteria
from regraft.run.scan import CheckpointStatus
from regraft.run.scores import TUNED, Measure, Scores, best_of, content_key, ranked_by, references_of
from regraft.run.uploads import EXPORT_FOLDER, Receipt, Uploads, published_files
from regraft.stages.destinations.owner import Sender
from regraft.stages.destinations.records import Record, read_record
from regraft.stages.destinations.settings import hub_repository
from regraft.stages.destinations.store import Store, inside
from regraft.stages.destinations.transfer import (
    MismatchError,
    differing,
    is_intact,
    put_small,
    reaching,
    read_small,
    seal,
    send,
)
from regraft.stages.publish.model_card import CARD, SIGNATURE, model_card

LOCK = "publishing"
BEST = "regraft-best.json"

log = logging.getLogger(__name__)


class Best(Record):
    name: str
    folder: str
    metric: str
    value: float
    # Its other scores, and for a tuned model the criteria of its search. Earlier releases stored neither.
    metrics: dict[str, Measure] = Field(default_factory=dict)
    criteria: Criteria | None = None

    @classmethod
    def of(cls, name: str, folder: str, scores: Scores) -> Self:
        metric = ranked_by({name: scores}) or next(iter(scores.metrics))
        everything = {"metrics": scores.metrics, "criteria": scores.criteria}
        return cls(name=name, folder=folder, metric=metric, value=scores.metrics[metric].value, **everything)


def publish_graft(sender: Sender, status: CheckpointStatus) -> str:
    """Returns where it is."""
    root, settings, manifest = sender.root, sender.settings, status.manifest
    assert settings.to
    assert manifest
    if edited := status.facts.graft.edited:
        raise InputError(
            f"{status.graft}: {few(edited)} was edited, so it is not the graft that its manifest describes. "
            "`regraft merge --redo-final` keeps the edit aside, and makes a graft that can be published."
        )
    repository = hub_repository(settings.to)
    try:
        with explaining_os_errors(root):
            public = public_files(status.graft, manifest)
    except DamagedOutputError as error:  # On this error the stage verifies the graft, and has it made again.
        raise MismatchError(str(error)) from None
    rewritten = {name: astuple(record_of_bytes(content)) for name, content in public.items()}
    manifest_bytes = public.get(MANIFEST, manifest.to_bytes())
    published = parse_manifest(manifest_bytes, MANIFEST)
    with explaining_os_errors(root), lock_in(root, LOCK, root), sender.claiming(settings.to) as store:
        is_winner = settings.grafts == "best" and _beats_earlier_winner(store, root, status)
        # Only a repository, with its history, can have a model replaced safely.
        folder = "" if repository and is_winner else _folder_for(store, status.name, published, manifest)
        there = store.listing(folder)
        stale = [name for name in there if name == MANIFEST or (is_model_file(name) and name not in manifest.files)]
        receipt = Receipt(store.url, folder, "", rewritten)
        earlier, files = _export_in(store, folder), published_files(status, receipt)
        if earlier and (status.export or earlier.graft != content_key(manifest)):
            names = {f"{EXPORT_FOLDER}/{name}" for name in (*earlier.files, EXPORT_MANIFEST)}
            store.change({}, [inside(folder, name) for name in sorted(names & there.keys() - files.keys())])
        send(store, folder, status.graft, published.files, stale, public)
        if status.export:
            send(store, inside(folder, EXPORT_FOLDER), export_of(status.graft), status.export.files)

        served = {f"as {kind}": each for kind, each in status.export.scores.items()} if status.export else {}
        columns = {"this model": status.scores, **served, **references_of(root)} if status.scores else {}
        attempts = leading_to(status.checkpoint.step, read_attempts(root))
        readme = model_card(status.name, manifest, columns, repository, folder, attempts)
        places = {inside(folder, CARD), *[CARD] * bool(repository and (is_winner or settings.grafts == "all"))}
        put_small(store, {place: readme for place in places if _is_our_card(store, place)})
        put_small(store, {inside(folder, MANIFEST): manifest_bytes})
        if is_winner and status.scores:
            put_small(store, {BEST: Best.of(status.name, folder, status.scores).to_bytes()})
        Uploads(root).note_published(status, receipt._replace(seal=seal(store, folder, files)))
    log.info("%s is published and verified: %s", status.name, inside(store.url, folder))
    return inside(store.url, folder)


def has_intact_copy(status: CheckpointStatus, receipt: Receipt) -> bool:
    assert status.manifest
    with reaching(receipt.url) as store:
        if MANIFEST in receipt.rewritten:
            has_manifest = not differing(store, receipt.folder, {MANIFEST: FileRecord(*receipt.rewritten[MANIFEST])})
        else:
            has_manifest = _manifest_in(store, receipt.folder) == status.manifest
        return has_manifest and is_intact(store, receipt.folder, published_files(status, receipt), receipt.seal)


def verify_published(url: str) -> Manifest:
    """`regraft verify URL`."""
    url, folder = url.rstrip("/"), ""
    if hub_repository(url.rpartition("/")[0]):
        url, _, folder = url.rpartition("/")
    with reaching(url) as store:
        place, manifest = inside(url, folder), _manifest_in(store, folder)
        if manifest is None:
            raise InputError(f"{place}: has no whole {MANIFEST}. Name a graft's folder, or finish its upload.")
        exported = export.files if (export := _export_in(store, folder)) else {}
        files = {f"{EXPORT_FOLDER}/{name}": each for name, each in exported.items() if name.endswith(".gguf")}
        if changed := differing(store, folder, manifest.files | files):
            raise DamagedOutputError(
                f"{place}: {few(changed)} is missing, or does not match {MANIFEST}. Copy it again."
            )
    return manifest


def _manifest_in(store: Store, folder: str) -> Manifest | None:
    name = inside(folder, MANIFEST)
    with suppress(DamagedOutputError):
        return parse_manifest(read_small(store, name) or b"", f"{store.url}/{name}")
    return None


def _export_in(store: Store, folder: str) -> ExportManifest | None:
    name = inside(folder, f"{EXPORT_FOLDER}/{EXPORT_MANIFEST}")
    with suppress(DamagedOutputError):
        return parse_export_manifest(read_small(store, name) or b"", f"{store.url}/{name}")
    return None


def _folder_for(store: Store, name: str, published: Manifest, local: Manifest) -> str:
    """Another graft of that name may be the last copy of its checkpoint, so it stays.

    Earlier releases published the local files as they were, so a copy of those is this graft too.
    """
    ours = {content_key(published), content_key(local)}
    folders = (name if number == 1 else f"{name}.{number}" for number in count(1))
    return next(each for each in folders if content_key(_manifest_in(store, each) or local) in ours)


def _is_our_card(store: Store, name: str) -> bool:
    content = read_small(store, name)
    return content is None or SIGNATURE.encode() in content


def _beats_earlier_winner(store: Store, root: Path, status: CheckpointStatus) -> bool:
    """After a restore, the winner so far may be on no disk but the destination's."""
    earlier = read_record(store, BEST, Best)
    if not (earlier and (ours := status.scores)):
        return True
    is_ours = earlier.name == TUNED and Markers(root).keys(TUNED, "published")
    if is_ours or any(each.name == earlier.name for each in find_checkpoints(root)):
        return True
    one_score = Measure(value=earlier.value, low=earlier.value, high=earlier.value)
    metrics = earlier.metrics or ours.metrics | {earlier.metric: one_score}
    if not earlier.metrics and earlier.metric in LEARNED and earlier.metric in ours.metrics:
        ours = ours.model_copy(update={"best_by": earlier.metric})  # No other score of the two can be compared.
    theirs = ours.model_copy(update={"metrics": metrics, "criteria": ours.criteria or earlier.criteria})
    return best_of({"earlier": theirs, "ours": ours}) != "earlier"
