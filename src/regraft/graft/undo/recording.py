"""Writes a record, and proves it: the weights are rebuilt from what will stay, and compared with the source.

One kernel predicts for the writing and another for the proof, so a fault in either cannot pass.
"""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from regraft.checkpoints.model_files import (
    CONFIG,
    GRAFT_FOLDER,
    SETTINGS_FILES,
    TEMPLATE_FOLDER,
    is_training_file,
    may_hold_weights,
    weight_files,
)
from regraft.checkpoints.trainer import STATE
from regraft.errors import InputError, PassingError
from regraft.graft.manifest import MANIFEST, Manifest
from regraft.graft.matching import Tensors
from regraft.graft.plan import Plan
from regraft.graft.precision import kept_in_fp32
from regraft.graft.undo import prediction
from regraft.graft.undo.cleaned import Cleaned, find_cleaned
from regraft.graft.undo.prediction import Described, Filler
from regraft.graft.undo.rebuilding import Rebuilder, inputs_to_try
from regraft.graft.undo.record import (
    CORRECTIONS,
    KEPT,
    RECORD,
    TENSORS,
    UndoRecord,
    check_files,
    graft_hash,
    read_record,
    staging_folder,
)
from regraft.storage import copy_synced, drop_from_cache, json_bytes, sync, sync_folders, write_synced
from regraft.weights.blocks import BLOCK_BYTES, BlockWork, process_blocks, record_of_file
from regraft.weights.compute import Computer, choose_kernel, scratch
from regraft.weights.corrections import CorrectionWriter
from regraft.weights.dtypes import F32
from regraft.weights.index import open_weights
from regraft.weights.numpy_kernel import NumpyKernel

_BLOCK_OF_DISK = 4096


@dataclass(frozen=True)
class Recording:
    """The record for the graft in `graft`, which `plan` made or would make. Unless `exact`, fp32 is rounded."""

    plan: Plan
    graft: Path
    manifest: Manifest
    exact: bool

    @cached_property
    def rounded(self) -> set[str]:
        """What a model keeps in fp32 on purpose, such as a router's bias, is not rounded."""
        if self.exact or self.plan.lineup.is_adapter:
            return set()
        own = self.plan.lineup.weights.tensors
        wide = {name for name, tensor in own.items() if tensor.dtype == F32}
        return wide and wide - kept_in_fp32([own], self.plan.sources["checkpoint"].model_config())

    def measure(self) -> int:
        """The room that it needs. This takes as long as writing it does."""
        kept = (len(each) if isinstance(each, bytes) else each.stat().st_size for each in self._kept.values())
        sizes = [*kept, *[_BLOCK_OF_DISK] * 3]  # And two folders, and undo.json.
        if not self.plan.lineup.is_adapter:
            corrections, described = self._correct(None)
            sizes += corrections, len(prediction.described_to_bytes(described))
        return sum(size + -size % _BLOCK_OF_DISK for size in sizes)

    def commit(self, folder: Path) -> None:
        """It gets its name only once it is proved. Use inside `owning` the graft."""
        draft = staging_folder(folder.parent)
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
        roles: tuple[str, ...] = ()
        if not self.plan.lineup.is_adapter:
            with (folder / CORRECTIONS).open("xb", buffering=0) as file:
                _, described = self._correct(file.fileno())
                os.fsync(file.fileno())
            write_synced(folder / TENSORS, prediction.described_to_bytes(described))
            roles = prediction.roles_in(self.plan)
        source, names = self.plan.sources["checkpoint"], (path for path in folder.rglob("*") if path.is_file())
        earlier = source.undo if isinstance(source, Cleaned) else None
        record = UndoRecord(
            checkpoint=self.plan.inputs["checkpoint"].fingerprint,
            graft=graft_hash(self.manifest),
            inputs={role: self.plan.inputs[role] for role in roles},
            read_from=self.plan.lineup.weights.read_from,
            rounded=bool(self.rounded or (earlier and earlier.rounded)),
            files={str(path.relative_to(folder)): record_of_file(path) for path in sorted(names)},
            left=earlier.left if earlier else _unread_weights(source.folder),
        )
        write_synced(folder / RECORD, record.to_bytes())

    def prove(self, folder: Path) -> None:
        """Raises unless the record in `folder`, as it is on the disk, gives the source back."""
        drop_from_cache(folder / RECORD)
        record, differs = read_record(folder), PassingError(f"{folder.parent}: its undo record does not rebuild it.")
        for name, content in self._kept.items():
            if isinstance(content, Path) and record.files.get(f"{KEPT}/{name}") != record_of_file(content):
                raise differs
        if self.plan.lineup.is_adapter:
            check_files(folder, record)
            return
        drop_from_cache(folder / CORRECTIONS)
        own, rebuilder = self.plan.lineup.weights.tensors, _rebuilder(folder, record, self.graft, {})
        back = {each.name: each for group in rebuilder.groups.values() for each in group}
        if back.keys() != own.keys() or not all(
            each.shape == own[name].shape and (each.dtype == own[name].dtype) != (name in self.rounded)
            for name, each in back.items()
        ):
            raise differs
        kernel = choose_kernel(None)

        def comparing(size: int, true: Filler) -> BlockWork:
            computer, buffer = Computer(kernel, refuse_non_finite=False), scratch(BLOCK_BYTES)

            def compare(offset: int, block: memoryview) -> None:
                rebuilder.fill(size, offset, block)
                true(computer, offset, expected := buffer[: len(block)])
                if not np.array_equal(np.frombuffer(block, np.uint8), np.frombuffer(expected, np.uint8)):
                    raise differs

            return compare

        for size, group in rebuilder.groups.items():
            _over_blocks(rebuilder.sizes[size], partial(comparing, size, prediction.truth(group, own)))

    def _correct(self, descriptor: int | None) -> tuple[int, list[Described]]:
        """Writes the corrections, and returns their size."""
        described, kernel = prediction.describe(self.plan, self.rounded), NumpyKernel()
        groups = dict(prediction.by_word_size(described))
        blocks = {size: -(prediction.stream_bytes(group) // -BLOCK_BYTES) for size, group in groups.items()}
        writer, first_block = CorrectionWriter(descriptor, sum(blocks.values())), 0
        graft, own = open_weights(self.graft).tensors, self.plan.lineup.weights.tensors
        donors: dict[str, Tensors] = {role: self.plan.lineup.opened[role] for role in prediction.roles_in(self.plan)}

        def correcting(size: int, first: int, true: Filler, predicted: Filler) -> BlockWork:
            computer, buffer = Computer(kernel), scratch(BLOCK_BYTES)

            def correct(offset: int, block: memoryview) -> None:
                true(computer, offset, block)
                predicted(computer, offset, guess := buffer[: len(block)])
                writer.add(first + offset // BLOCK_BYTES, size, block, guess)

            return correct

        for size, group in groups.items():
            fillers = prediction.truth(group, own), prediction.predictor(group, graft, donors)
            _over_blocks(prediction.stream_bytes(group), partial(correcting, size, first_block, *fillers))
            first_block += blocks[size]
        return writer.size, described

    @cached_property
    def _kept(self) -> dict[str, Path | bytes]:
        """All that a graft reads beside the weights, and the trainer's log."""
        source, lineup = self.plan.sources["checkpoint"], self.plan.lineup
        paths = [source.folder / name for name in (*SETTINGS_FILES, STATE)]
        paths += source.folder.glob(f"{TEMPLATE_FOLDER}/*.jinja")
        if "auto_map" in source.model_config():
            paths += (path for path in source.folder.glob("*.py") if not is_training_file(path.name))
        if lineup.is_adapter:
            paths += (source.folder / name for name in weight_files(source.folder))
        kept: dict[str, Path | bytes] = {str(each.relative_to(source.folder)): each for each in paths if each.is_file()}
        return kept | ({CONFIG: json_bytes(lineup.weights.config)} if lineup.weights.config else {})


def check_record(cleaned: Cleaned) -> None:
    """With no source to compare with: raises unless every block is rebuilt with the hash that the source had."""
    if cleaned.is_kept_whole:
        check_files(cleaned.undo_folder, cleaned.undo)
        return
    rebuilder = _rebuilder(cleaned.undo_folder, cleaned.undo, cleaned.graft, cleaned.given)
    for size, length in rebuilder.sizes.items():
        _over_blocks(length, partial(partial, rebuilder.fill, size))


def verify_record(folder: Path) -> Path:
    """`regraft verify RECORD`. Returns the graft that it is the record of."""
    grafts = (path.parent for path in folder.parent.glob(f"{GRAFT_FOLDER}*/{MANIFEST}"))
    found = (find_cleaned(str(folder.parent), graft, None) for graft in grafts)
    cleaned = next((each for each in found if each and each.undo_folder == folder), None)
    if cleaned is None:
        raise InputError(f"{folder}: its graft is not beside it. Put the graft in {folder.parent / GRAFT_FOLDER}.")
    check_record(cleaned)
    return cleaned.graft


def _rebuilder(folder: Path, record: UndoRecord, graft: Path, given: dict[str, str]) -> Rebuilder:
    return Rebuilder(folder, record, graft, inputs_to_try(record, given, only_given=False))


def _over_blocks(length: int, new_worker: Callable[[], BlockWork]) -> None:
    process_blocks(length, new_worker, lambda size: None)


def _unread_weights(folder: Path) -> dict[str, int]:
    read = weight_files(folder)
    others = (path for path in folder.iterdir() if path.name not in read and path.is_file())
    return {path.name: path.stat().st_size for path in others if may_hold_weights(path.name)}
