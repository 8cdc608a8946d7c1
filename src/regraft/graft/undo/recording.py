"""Writes an undo record, and tests it by rebuilding the checkpoint's weights from the files that clean-up keeps."""

import glob
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from regraft.checkpoints.layouts.model_files import (
    ADAPTER_CONFIG,
    CONFIG,
    SETTINGS_FILES,
    TEMPLATE_FOLDER,
    is_training_file,
    may_hold_weights,
    weight_files,
)
from regraft.checkpoints.layouts.trainer import STATE
from regraft.checkpoints.weights.blocks import record_of_cached_file, record_of_file
from regraft.checkpoints.weights.dtypes import F32
from regraft.checkpoints.weights.finite import find_divergence
from regraft.checkpoints.weights.index import open_weights
from regraft.core.errors import InputError, TransientError
from regraft.core.storage import copy_synced, drop_from_cache, json_bytes, sync, sync_folders, write_synced
from regraft.graft.manifest import MANIFEST, InputRecord, Manifest
from regraft.graft.plan import Plan
from regraft.graft.precision import kept_in_fp32
from regraft.graft.sources import Source, open_tensors
from regraft.graft.undo import prediction
from regraft.graft.undo.cleaned import Cleaned, find_cleaned
from regraft.graft.undo.correcting import compare_with_hashes, compare_with_source, write_corrections
from regraft.graft.undo.inputs import bytes_to_copy, copies_in, keep_copy, without_a_copy
from regraft.graft.undo.rebuilding import Rebuilder, inputs_to_try, lasting_inputs
from regraft.graft.undo.record import (
    CORRECTIONS,
    KEPT,
    RECORD,
    TENSORS,
    UndoRecord,
    check_files,
    graft_beside,
    graft_hash,
    read_record,
    staging_folder,
)

_BLOCK_OF_DISK = 4096


class Recording:
    """Measures, writes and tests the undo record for the graft in `graft`, which `plan` made or would make.

    Unless `exact`, fp32 values are recorded rounded to bf16. This object keeps little of the plan, because with many
    tensors the plan is most of a graft's memory.
    """

    def __init__(self, root: Path, plan: Plan, graft: Path, manifest: Manifest, *, exact: bool) -> None:
        self._root = root
        source, lineup = plan.sources["checkpoint"], plan.lineup
        self._graft, self._own, self._kept = graft, lineup.weights.tensors, _kept_files(plan)
        self._operands = {} if lineup.is_adapter else {role: plan.sources[role] for role in lineup.opened}
        wide = (
            set() if exact or lineup.is_adapter else {name for name, tensor in self._own.items() if tensor.dtype == F32}
        )
        # What a model keeps in fp32 on purpose, such as a router's bias, is not rounded.
        self.rounded = wide and wide - kept_in_fp32([self._own], source.model_config())
        if plan.report.from_instruct or plan.report.partly_grafted:
            # Grafting did not check every value for NaN, and rounding can turn NaN into a number.
            self.rounded = {name for name in self.rounded if not find_divergence({name: self._own[name]})}
        self._described = None if lineup.is_adapter else prediction.describe(plan, self.rounded)
        earlier = source.undo if isinstance(source, Cleaned) else None
        self._record = UndoRecord(
            checkpoint=plan.inputs["checkpoint"].fingerprint,
            graft=graft_hash(manifest),
            inputs={role: plan.inputs[role] for role in self._operands},
            read_from=lineup.weights.read_from,
            rounded=bool(self.rounded or (earlier and earlier.rounded)),
            files={},
            left=earlier.left if earlier else _unread_weights(source.folder),
            blend=plan.options.is_blend and not lineup.is_adapter,
        )

    def measure(self) -> int:
        """Returns the disk space needed by the undo record, and by new copies of the models that it reads.

        Nothing is written, but this takes as long as writing the undo record.
        """
        kept = (len(file) if isinstance(file, bytes) else file.stat().st_size for file in self._kept.values())
        sizes = [*kept, *[_BLOCK_OF_DISK] * 3]  # The three blocks are for two folders and undo.json.
        sizes.append(bytes_to_copy(without_a_copy(self._record.inputs, copies_in(self._root)).values()))
        if self._described:
            sizes += self._correct(None), len(prediction.described_to_bytes(self._described))
        return sum(size + -size % _BLOCK_OF_DISK for size in sizes)

    def commit(self, folder: Path) -> None:
        """Writes the undo record under a temporary name, and renames it to `folder` once it has rebuilt the checkpoint.

        The caller must hold the lock that `owning` takes on the graft.
        """
        draft = staging_folder(folder)
        try:
            draft.mkdir()
            self._write(draft)
            sync_folders(draft)
            self.prove(draft)
            draft.rename(folder)
            sync(folder.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _write(self, folder: Path) -> None:
        (folder / KEPT).mkdir()
        for name, content in self._kept.items():
            (folder / KEPT / name).parent.mkdir(exist_ok=True)
            copy_synced(content, folder / KEPT / name)
        if self._described:
            with (folder / CORRECTIONS).open("xb", buffering=0) as file:
                self._correct(file.fileno())
                os.fsync(file.fileno())
            write_synced(folder / TENSORS, prediction.described_to_bytes(self._described))
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        # These hashes are of what was written. `prove` then reads each of the files from the disk.
        files = {str(path.relative_to(folder)): record_of_cached_file(path) for path in paths}
        write_synced(folder / RECORD, replace(self._record, files=files).to_bytes())

    def prove(self, folder: Path) -> None:
        """Raises unless the undo record in `folder`, read back from the disk, rebuilds the checkpoint's weights.

        The test reads regraft's own copies of the residual or the models, and not the user's folders. A local input
        that has no copy in ROOT/undo-inputs is first copied there.
        """
        drop_from_cache(folder / RECORD)
        record, differs = read_record(folder), _not_rebuilt(folder)
        for name, content in self._kept.items():
            if isinstance(content, Path) and record.files.get(f"{KEPT}/{name}") != record_of_file(content):
                raise differs
        if not self._described:
            check_files(folder, record)
            return
        drop_from_cache(folder / CORRECTIONS)

        def compare(to_copy: Mapping[str, InputRecord]) -> None:
            for role, original in to_copy.items():
                keep_copy(self._root, self._operands[role], original)
            rebuilder = Rebuilder(folder, record, self._graft, lasting_inputs(record, copies_in(self._root)))
            compare_with_source(rebuilder, self._own, self.rounded, differs)

        try:
            compare(without_a_copy(self._record.inputs, copies_in(self._root)))
        except InputError:  # A copy may have been damaged since it was made, and copying again mends it.
            compare(without_a_copy(self._record.inputs, []))

    def _correct(self, descriptor: int | None) -> int:
        assert self._described
        operands = {role: open_tensors(source, role) for role, source in self._operands.items()}
        return write_corrections(descriptor, self._described, self._own, open_weights(self._graft).tensors, operands)


def _not_rebuilt(record: Path) -> TransientError:
    return TransientError(
        f"{record.parent}: its undo record does not rebuild its weights. Check the disk, and try again.",
    )


def _kept_files(plan: Plan) -> dict[str, Path | bytes]:
    """Returns the checkpoint's files that its undo record copies: config, tokenizer, trainer state and adapter."""
    source, lineup = plan.sources["checkpoint"], plan.lineup
    folder, unread = source.settings, {ADAPTER_CONFIG} if not lineup.is_adapter else set()
    paths = [folder / name for name in {*SETTINGS_FILES, STATE} - unread]
    paths += folder.glob(f"{TEMPLATE_FOLDER}/*.jinja")
    if "auto_map" in source.model_config():
        paths += (path for path in folder.glob("*.py") if not is_training_file(path.name))
    if lineup.is_adapter:
        paths += (folder / name for name in weight_files(folder))
    kept: dict[str, Path | bytes] = {str(path.relative_to(folder)): path for path in paths if path.is_file()}
    return kept | ({CONFIG: json_bytes(lineup.weights.config)} if lineup.weights.config else {})


def check_record(cleaned: Cleaned) -> None:
    """Raises unless a checkpoint's undo record rebuilds every block of the weights with the hash that it had.

    The checkpoint's own files are not needed.
    """
    if cleaned.is_kept_whole:
        check_files(cleaned.undo_folder, cleaned.undo)
    else:
        compare_with_hashes(cleaned.rebuilder())


def keep_inputs_of(root: Path, cleaned: Cleaned) -> bool:
    """Copies the local models or residual that an existing undo record needs into ROOT/undo-inputs.

    Returns False if they cannot be found. They are looked for at their recorded paths, and among `cleaned.given`. Only
    a set of inputs that rebuilds the checkpoint's weights is copied.
    """
    record, copies = cleaned.undo, copies_in(root)
    if not (missing := without_a_copy(record.inputs, copies)):
        return True
    for inputs in inputs_to_try(record, cleaned.given, copies, only_given=False):
        if inputs.keys() == record.inputs.keys():
            with suppress(InputError):
                compare_with_hashes(Rebuilder(cleaned.undo_folder, record, cleaned.graft, [inputs]))
                for role, original in missing.items():
                    keep_copy(root, Source.locate(inputs[role]), original)
                return True
    return False


def verify_record(folder: Path) -> Path:
    """Checks the undo record in `folder` for `regraft verify`, and returns the folder of its graft."""
    grafts = (path.parent for path in folder.parent.glob(f"{glob.escape(graft_beside(folder).name)}*/{MANIFEST}"))
    found = (find_cleaned(str(folder.parent), graft, None) for graft in grafts)
    cleaned = next((candidate for candidate in found if candidate and candidate.undo_folder == folder), None)
    if cleaned is None:
        raise InputError(f"{folder}: its graft is not beside it. Put the graft in {graft_beside(folder)}.")
    check_record(cleaned)
    return cleaned.graft


def _unread_weights(folder: Path) -> dict[str, int]:
    read = weight_files(folder)
    others = (path for path in folder.glob("*") if path.name not in read and path.is_file())
    return {path.name: path.stat().st_size for path in others if may_hold_weights(path.name)}
