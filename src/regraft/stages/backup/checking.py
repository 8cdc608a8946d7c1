"""Checks that the copies in the backup are still there, before anything relies on them."""

from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from pathlib import Path

from regraft.core.errors import explaining_os_errors
from regraft.run.keeping import HeldBackError, Run, Stages
from regraft.run.tuned import scan_models
from regraft.stages.backup.parts import BackupPlan, Part
from regraft.stages.destinations.copies import COPY, Copy
from regraft.stages.destinations.json_files import read_json_file
from regraft.stages.destinations.receipts import Claim, claims_of_published, forget_false_claims
from regraft.stages.destinations.survival import survives
from regraft.stages.destinations.transfer import is_intact, reaching


def check_all_copies(root: Path, stages: Stages) -> None:
    """Checks every copy in the backup, and forgets those whose files are missing or have the wrong size."""
    with explaining_os_errors(root):
        plan = BackupPlan(Run(root, scan_models(root, None)), stages)
        claims = list(_claims(plan, plan.every_part()))
    forget_false_claims(root, claims)


def check_copies_of(root: Path, stages: Stages, name: str) -> None:
    """Checks the uploaded copies from which one model would be restored, and forgets those that are not whole.

    They include the model's published graft, if it has one.
    """
    with explaining_os_errors(root):
        plan = BackupPlan(Run(root, scan_models(root, None)), stages)
        model = plan.models.get(name)
        claims = [*claims_of_published(root, [model]), *_claims(plan, plan.parts_of(model))] if model else []
    forget_false_claims(root, claims, are_few=True)


def files_with_lasting_copies(plan: BackupPlan, at_stake: Set[Path]) -> set[Path]:
    """Returns the local files that have a copy in a backup which outlives this machine.

    It checks each such copy's content, and raises HeldBackError if one has changed.
    """
    copied = set[Path]()
    # A checkpoint of which only the weights have a copy is copied whole, so that it can be resumed from one folder.
    for part in (part for part in plan.every_part() if part.area != "weights"):
        receipt, paths = plan.receipt(part), {part.source / name for name in part.files}
        if receipt and survives(receipt.url, plan.settings) and not at_stake.isdisjoint(paths):
            with reaching(receipt.url) as store:
                copy = read_json_file(store, f"{receipt.folder}/{COPY}", Copy)
                if not copy or not is_intact(store, f"{receipt.folder}/files", copy.files, receipt.seal):
                    plan.receipts.forget_in_backup(part.name, part.area)
                    raise HeldBackError(
                        f"the backup of {part.name} at {receipt.url} has changed. Run the same command again"
                    )
            copied |= paths
    return copied


def _claims(plan: BackupPlan, parts: Iterable[Part]) -> Iterator[Claim]:
    for part in parts:
        with suppress(FileNotFoundError):  # Clean-up has just deleted the part, so its receipt counts for nothing.
            if receipt := plan.receipt(part):
                names = () if part.area == "replies" else part.files  # The replies are packed into one file.
                sizes = {f"{receipt.folder}/files/{name}": (part.source / name).stat().st_size for name in names}
                yield Claim(part.name, part.area, receipt, {**sizes, f"{receipt.folder}/{COPY}": None})
