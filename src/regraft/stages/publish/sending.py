"""Publishes a graft without its local paths. Its files and variants go first, then its card, and its manifest last."""

import logging
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

from pydantic import Field

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.model_files import is_model_file
from regraft.checkpoints.layouts.places import variants_of
from regraft.checkpoints.weights.blocks import record_of_bytes
from regraft.core.errors import DamagedOutputError, InputError, explaining_os_errors
from regraft.core.formatting import few
from regraft.graft.manifest import MANIFEST, Manifest, parse_manifest
from regraft.graft.public import public_files
from regraft.run.attempts import leading_to, read_attempts
from regraft.run.locks import lock_in
from regraft.run.model import Model
from regraft.run.ranking import LEARNED, Criteria
from regraft.run.scores import TUNED, Measure, Scores, best_of, content_key, ranked_by, references_of
from regraft.run.variants import VARIANTS_MANIFEST, VariantsManifest, parse_variants_manifest
from regraft.stages.destinations.json_files import JsonFile, read_json_file
from regraft.stages.destinations.owner import Sender
from regraft.stages.destinations.receipts import VARIANTS_FOLDER, Receipt, Receipts, destinations_of, published_files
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


class Best(JsonFile):
    """The content of regraft-best.json, which names the best model that has been published to a destination."""

    name: str
    folder: str
    metric: str
    value: float
    # Its other scores, and for a tuned model the criteria of its search. Earlier releases stored neither.
    metrics: dict[str, Measure] = Field(default_factory=dict)
    criteria: Criteria | None = None
    marking: int = 1  # The version of the rules that marked its replies.

    @classmethod
    def of(cls, name: str, folder: str, scores: Scores) -> Self:
        metric = ranked_by({name: scores}) or next(iter(scores.metrics))
        everything = {"metrics": scores.metrics, "criteria": scores.criteria, "marking": scores.marking}
        return cls(name=name, folder=folder, metric=metric, value=scores.metrics[metric].value, **everything)


def publish_graft(sender: Sender, model: Model) -> str:
    """Uploads a graft, verifies the copy, and returns where it is."""
    root, settings, manifest = sender.root, sender.settings, model.manifest
    assert settings.to
    assert manifest
    if edited := model.graft_facts.edited:
        raise InputError(
            f"{model.graft}: {few(edited)} was edited, so it is not the graft that its manifest describes. "
            "`regraft merge --redo-final` keeps the edit aside, and makes a graft that can be published."
        )
    repository = hub_repository(settings.to)
    try:
        with explaining_os_errors(root):
            public = public_files(model.graft, manifest)
    except DamagedOutputError as error:  # On this error the stage verifies the graft, and has it made again.
        raise MismatchError(str(error)) from None
    rewritten = {name: record_of_bytes(content) for name, content in public.items()}
    manifest_bytes = public.get(MANIFEST, manifest.to_bytes())
    published = parse_manifest(manifest_bytes, MANIFEST)
    with explaining_os_errors(root), lock_in(root, LOCK, root), sender.claiming(settings.to) as store:
        is_winner = settings.grafts == "best" and _beats_earlier_winner(store, root, model)
        # Only a repository, with its history, can have a model replaced safely.
        folder = "" if repository and is_winner else _folder_for(store, model.name, published, manifest)
        there = store.listing(folder)
        stale = [name for name in there if name == MANIFEST or (is_model_file(name) and name not in manifest.files)]
        receipt = Receipt(url=store.url, folder=folder, rewritten=rewritten)
        earlier, files = _variants_in(store, folder), published_files(model, receipt)
        if earlier and (model.variants or earlier.graft != content_key(manifest)):
            names = {f"{VARIANTS_FOLDER}/{name}" for name in (*earlier.files, VARIANTS_MANIFEST)}
            store.change({}, [inside(folder, name) for name in sorted(names & there.keys() - files.keys())])
        send(store, folder, model.graft, published.files, stale, public)
        if model.variants:
            send(store, inside(folder, VARIANTS_FOLDER), variants_of(model.graft), model.variants.files)

        served = {f"as {kind}": scores for kind, scores in model.variants.scores.items()} if model.variants else {}
        columns = {"this model": model.scores, **served, **references_of(root)} if model.scores else {}
        attempts = leading_to(model.step, read_attempts(root))
        readme = model_card(model.name, manifest, columns, repository, folder, attempts)
        places = {inside(folder, CARD), *([CARD] if repository and (is_winner or settings.grafts == "all") else [])}
        put_small(store, {place: readme for place in places if _is_our_card(store, place)})
        put_small(store, {inside(folder, MANIFEST): manifest_bytes})
        if is_winner and model.scores:
            put_small(store, {BEST: Best.of(model.name, folder, model.scores).to_bytes()})
        receipt.seal = seal(store, folder, files)
        Receipts(root).note_published(model, receipt)
    log.info("%s is published and verified: %s", model.name, inside(store.url, folder))
    return inside(store.url, folder)


def has_intact_copy(model: Model, receipt: Receipt) -> bool:
    assert model.manifest
    with reaching(receipt.url) as store:
        if MANIFEST in receipt.rewritten:
            has_manifest = not differing(store, receipt.folder, {MANIFEST: receipt.rewritten[MANIFEST]})
        else:
            has_manifest = _manifest_in(store, receipt.folder) == model.manifest
        return has_manifest and is_intact(store, receipt.folder, published_files(model, receipt), receipt.seal)


def verify_published(url: str) -> Manifest:
    """Checks a published graft against its own manifest, for `regraft verify URL`."""
    url, folder = url.rstrip("/"), ""
    if hub_repository(url.rpartition("/")[0]):
        url, _, folder = url.rpartition("/")
    with reaching(url) as store:
        place, manifest = inside(url, folder), _manifest_in(store, folder)
        if manifest is None:
            raise InputError(f"{place}: has no whole {MANIFEST}. Name a graft's folder, or finish its upload.")
        listed = variants.files if (variants := _variants_in(store, folder)) else {}
        files = {f"{VARIANTS_FOLDER}/{name}": file for name, file in listed.items() if name.endswith(".gguf")}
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


def _variants_in(store: Store, folder: str) -> VariantsManifest | None:
    name = inside(folder, f"{VARIANTS_FOLDER}/{VARIANTS_MANIFEST}")
    with suppress(DamagedOutputError):
        return parse_variants_manifest(read_small(store, name) or b"", f"{store.url}/{name}")
    return None


def _folder_for(store: Store, name: str, published: Manifest, local: Manifest) -> str:
    """Returns the graft's folder at the destination.

    Another graft of the same name may be the last copy of its checkpoint, so it stays, and this one gets a number.
    Earlier releases published the local files as they were, so a copy of those counts as this graft too.
    """
    ours = {content_key(published), content_key(local)}
    folders = (name if number == 1 else f"{name}.{number}" for number in count(1))
    return next(folder for folder in folders if content_key(_manifest_in(store, folder) or local) in ours)


def _is_our_card(store: Store, name: str) -> bool:
    content = read_small(store, name)
    return content is None or SIGNATURE.encode() in content


def _beats_earlier_winner(store: Store, root: Path, model: Model) -> bool:
    """True if the model should replace the one that the destination names as its best.

    After a restore, that earlier model may exist only at the destination, so its stored scores are compared.
    """
    earlier = read_json_file(store, BEST, Best)
    if not (earlier and (ours := model.scores)):
        return True
    is_ours = earlier.name == TUNED and TUNED in destinations_of(root).published
    if is_ours or any(checkpoint.name == earlier.name for checkpoint in find_checkpoints(root)):
        return True
    one_score = Measure(value=earlier.value, low=earlier.value, high=earlier.value)
    metrics = earlier.metrics or ours.metrics | {earlier.metric: one_score}
    if not earlier.metrics and earlier.metric in LEARNED and earlier.metric in ours.metrics:
        ours = ours.model_copy(update={"best_by": earlier.metric})  # No other score of the two can be compared.
    if earlier.marking != ours.marking:  # Scores from replies do not compare, so only the losses can decide.
        if "domain_loss" not in metrics.keys() & ours.metrics.keys():
            return True
        metrics = ours.metrics | {name: measure for name, measure in metrics.items() if name.endswith("_loss")}
        ours = ours.model_copy(update={"best_by": "domain_loss"})
    theirs = ours.model_copy(update={"metrics": metrics, "criteria": ours.criteria or earlier.criteria})
    return best_of({"earlier": theirs, "ours": ours}) != "earlier"
